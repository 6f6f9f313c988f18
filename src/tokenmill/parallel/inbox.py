"""Reads links on threads of their own, so that a stage never holds up the one before it."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from tokenmill.parallel.link import Link, RankError
from tokenmill.parallel.messages import Message, receive_message


class Inbox:
    """One thread takes the messages. Once a link is lost, every further wait raises."""

    def __init__(self) -> None:
        self._arrived: SimpleQueue[Message | None] = SimpleQueue()
        self._early: dict[object, Message] = {}
        self._lock = threading.Lock()
        self._loss: str | None = None
        self._on_loss: Callable[[str], None] = lambda loss: None

    def listen(self, link: Link) -> None:
        def read() -> None:
            try:
                while True:
                    self._arrived.put(receive_message(link, may_take_long=True))
            except RankError as error:
                self.fail(str(error))
            except Exception as error:
                self.fail(f"{link.peer} has sent what cannot be read: {error!r}")

        link.streams = True
        threading.Thread(target=read, name="tokenmill-stage", daemon=True).start()

    def fail(self, loss: str) -> None:
        """Only the first cause counts, since one loss brings about the others."""
        with self._lock:
            if self._loss is not None:
                return
            self._loss, on_loss = loss, self._on_loss
        self._arrived.put(None)
        on_loss(loss)

    def watch(self, on_loss: Callable[[str], None]) -> None:
        with self._lock:
            self._on_loss, loss = on_loss, self._loss
        if loss is not None:
            on_loss(loss)

    def next(self, seconds: float | None = None) -> Message:
        try:
            message = None if self._loss is not None else self._arrived.get(timeout=seconds)
        except Empty:
            raise RankError(f"The pipeline has been silent for {seconds:g} seconds.") from None
        if message is None:
            raise RankError(str(self._loss))
        return message

    def take(self, key: object, seconds: float | None = None) -> Message:
        """The message with this "id". Those that come before it are kept for later."""
        while key not in self._early:
            message = self.next(seconds)
            self._early[message.header["id"]] = message
        return self._early.pop(key)
