"""The engine's thread, and the promise that every request gets a last update."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from tokenmill.contracts.errors import (
    BadRequestError,
    EngineClosedError,
    EngineDeadError,
    EngineStalledError,
    TokenmillError,
    TransferError,
)
from tokenmill.contracts.request import Deliver, EncodeRequest, EngineRequest, Update, Wake
from tokenmill.engine.core import EngineCore
from tokenmill.engine.tiers.peers import PeerCounters
from tokenmill.engine.watchdog import Watchdog
from tokenmill.system.out_of_memory import plain_message

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(eq=False)
class Submission:
    """A request in the loop. Its id is free for another as soon as it has been told to abort."""

    request_id: str
    deliver: Deliver
    transfer_ids: Sequence[str] = ()
    """The KV transfers that end with the request, however that ends."""
    is_aborted: bool = False


class EngineLoop:
    """Runs an `EngineCore` on a thread of its own. Every method may be called from any thread."""

    def __init__(self, core: EngineCore, stall_seconds: float) -> None:
        self._core: EngineCore | None = core
        self._process = os.getpid()
        self._stall_seconds = stall_seconds
        # SimpleQueue may be used from a finalizer, which is how an abandoned stream aborts.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()
        # The oldest submission of an id is the one that runs.
        self._submissions: dict[str, deque[Submission]] = {}
        self._calls: set[Future[Any]] = set()
        self.last_step_seconds = 0.0
        self._ending: tuple[type[TokenmillError], str, BaseException | None] | None = None
        self._stalled = False
        self._watchdog = Watchdog(stall_seconds, self._give_up)
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    @property
    def core(self) -> EngineCore:
        """The running core. Other threads may only read from it."""
        if (core := self._core) is None:
            raise self._error()
        return core

    @property
    def open_requests(self) -> int:
        return len(self._submissions)

    def check(self) -> None:
        """Raise the reason why the engine cannot take requests, if there is one."""
        self.check_process()
        if self._ending is not None:
            raise self._error()

    def check_process(self) -> None:
        """Raise in a forked child, which has no engine thread, and so would wait for ever."""
        if os.getpid() != self._process:
            raise EngineDeadError("An engine does not survive a fork. Create it in this process.")

    def submit(self, request: EngineRequest | EncodeRequest, deliver: Deliver) -> Submission:
        arrived = time.monotonic()
        self.check()
        with self._lock:
            self.check()
            if not all(
                submission.is_aborted for submission in self._submissions.get(request.id, ())
            ):
                raise BadRequestError(f"The request {request.id!r} is still running.", "request_id")
            transfer_ids = request.transfer_ids if isinstance(request, EngineRequest) else []
            submission = Submission(request.id, deliver, transfer_ids)
            self._submissions.setdefault(request.id, deque()).append(submission)
            self._commands.put(lambda: self.core.add(request, arrived))
        return submission

    def call(self, action: Callable[[EngineCore], Result]) -> Future[Result]:
        """Run a transfer's action between two steps. Only a TransferError spares the engine."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # Later commands may count on this one.

        def run() -> None:
            try:
                result = action(self.core)
            except TransferError as error:
                if self._claim(future):
                    future.set_exception(error)
            else:
                if self._claim(future):
                    future.set_result(result)

        with self._lock:
            self.check()
            self._calls.add(future)
            self._commands.put(run)
        return future

    def end_transfer(self, transfer_id: str) -> None:
        def end() -> None:
            if (transfers := self.core.transfers) is not None:
                transfers.peers.end(transfer_id)

        self._commands.put(end)

    def abort(self, request_id: str) -> None:
        self.check_process()  # The parent's engine thread may have held the lock.
        with self._lock:
            for submission in self._submissions.get(request_id, ()):
                self.withdraw(submission)

    def withdraw(self, submission: Submission) -> None:
        """Abort one submission, and spare a later one that has taken its id."""

        def abort() -> None:
            if self._running(submission.request_id) is submission:
                self.core.abort(submission.request_id)

        self._commands.put(abort)
        submission.is_aborted = True

    def reset(self) -> None:
        self.check()
        done = threading.Event()
        self._commands.put(self._reset)
        self._commands.put(done.set)
        while not done.wait(0.05):
            self.check()

    def fail(self, message: str) -> None:
        """End the engine for a fault that shows outside a step, such as a lost rank."""
        logger.error(message)
        self._end(EngineDeadError, message, None)

    def close(self, reason: str) -> None:
        if os.getpid() != self._process:
            return
        self._end(EngineClosedError, reason, None)
        if threading.current_thread() is not self._thread and not self._stalled:
            self._thread.join(self._stall_seconds)
            if self._core is None:  # It only writes to the tiers, which give up if they are stuck.
                self._thread.join()

    def _run(self) -> None:
        try:
            while self._ending is None:
                if not self.core.has_work and self._commands.empty():
                    self._watchdog.idle()
                    self._run_command(self._commands.get())
                self._watchdog.advance()
                for _ in range(self._commands.qsize()):
                    self._run_command(self._commands.get())
                if self.core.has_work and self._ending is None:
                    start = time.monotonic()
                    self.core.step()
                    self.last_step_seconds = time.monotonic() - start
                    self._deliver(self.core.take_updates())
        except BaseException as error:
            cause = plain_message(error, EngineDeadError)
            message = f"The engine's loop died: {cause or repr(error)}"
            logger.error(message, exc_info=cause is None)
            self._end(EngineDeadError, message, error)
        finally:
            self._watchdog.stop()
            core, self._core = self.core, None  # Frees the model, whoever refers to this loop.
            core.close()

    def _reset(self) -> None:
        self.core.reset()
        if (transfers := self.core.transfers) is not None:
            transfers.peers.counters = PeerCounters()

    def _claim(self, future: Future[Any]) -> bool:
        """Whether the caller is the first to settle a future. `_end` may race with the engine."""
        with self._lock:
            is_open = future in self._calls
            self._calls.discard(future)
        return is_open

    def _run_command(self, command: Callable[[], None]) -> None:
        command()
        self._deliver(self.core.take_updates())

    def _deliver(self, updates: list[Update]) -> None:
        sleepers: dict[Wake, list[Submission]] = {}
        # Under the lock, so that no update can follow the error from `_end`.
        with self._lock:
            for update in updates:
                if not (submissions := self._submissions.get(update.request_id)):
                    continue
                submission = submissions[0]
                if update.is_last:
                    self._retire(submission)
                if wake := submission.deliver([update]):
                    sleepers.setdefault(wake, []).append(submission)
        for wake, woken in sleepers.items():
            try:
                wake()
            except RuntimeError:  # The callers' event loop has closed.
                for submission in woken:
                    self.withdraw(submission)

    def _running(self, request_id: str) -> Submission | None:
        with self._lock:
            submissions = self._submissions.get(request_id)
            return submissions[0] if submissions else None

    def _retire(self, submission: Submission) -> None:
        submissions = self._submissions[submission.request_id]
        submissions.popleft()
        if not submissions:
            del self._submissions[submission.request_id]
        for transfer_id in submission.transfer_ids:
            self.end_transfer(transfer_id)

    def _give_up(self) -> None:
        self._stalled = True
        message = f"The engine has not finished a step in {self._stall_seconds:g} seconds."
        logger.error(message)
        self._end(EngineStalledError, message, None)

    def _end(self, kind: type[TokenmillError], message: str, cause: BaseException | None) -> None:
        with self._lock:
            if self._ending is not None:
                return
            self._ending = (kind, message, cause)
            waiting = [
                submission
                for submissions in self._submissions.values()
                for submission in submissions
            ]
        self._deliver(
            [Update(submission.request_id, error=self._error()) for submission in waiting]
        )
        for future in filter(self._claim, self._calls.copy()):
            future.set_exception(self._error())
        self._commands.put(lambda: None)  # Wakes an idle loop.

    def _error(self) -> TokenmillError:
        """A new exception each time: threads that raised one object would mix its tracebacks."""
        assert self._ending is not None
        kind, message, cause = self._ending
        error = kind(message)
        error.__cause__ = cause
        return error
