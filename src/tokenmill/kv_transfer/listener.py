"""The decoder's port, at which prefill workers deliver."""

import asyncio
import ipaddress
import logging
import socket
from weakref import WeakValueDictionary

from tokenmill.contracts.errors import ConfigError, TokenmillError, TransferError
from tokenmill.kv_transfer.connection import Connection
from tokenmill.kv_transfer.receiver import Receiver
from tokenmill.system.descriptors import most_unauthenticated
from tokenmill.system.logs import ThrottledLog

_log = ThrottledLog(logging.getLogger(__name__))

_HANDSHAKE_SECONDS = 10
_SECONDS_AFTER_FAILED_ACCEPT = 0.1


class Listener:
    def __init__(self, host: str, port: int, secret: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            address = socket.getaddrinfo(host, port, family)[0][4]
            if ipaddress.ip_address(address[0]).is_unspecified:
                raise ConfigError(
                    f"Prefill workers cannot connect to {host}. Give an address of this host."
                )
            self._socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"Cannot receive KV pages on {host} port {port}: {error}.") from None
        self.host, self.port = self._socket.getsockname()[:2]
        self._socket.setblocking(False)
        self.expected: WeakValueDictionary[str, Receiver] = WeakValueDictionary()
        """The receivers that wait for pages, by their ids. Each takes one connection."""
        self._secret = secret
        self._import_lock = asyncio.Lock()
        self._unauthenticated: dict[asyncio.Task[None], None] = {}
        self._tasks = {asyncio.create_task(self._accept())}

    async def close(self) -> None:
        for receiver in list(self.expected.values()):
            receiver.fail("The decoder is closing.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                accepted, (host, *_) = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError as error:
                _log.warning("A connection for KV pages could not be accepted: %s", error)
                await asyncio.sleep(_SECONDS_AFTER_FAILED_ACCEPT)
                continue
            # The oldest is displaced, so strangers cannot use up the descriptors.
            if len(self._unauthenticated) >= most_unauthenticated():
                oldest = next(iter(self._unauthenticated))
                oldest.cancel()
                await asyncio.wait([oldest], timeout=1)  # It has then closed its socket.
            connection = Connection(accepted, f"The prefill worker at {host}")
            task = asyncio.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)  # The task starts, and a flood does not hold the event loop.

    async def _serve(self, connection: Connection) -> None:
        receiver = None
        try:
            with connection.closing():
                receiver = await self._receiver_of(connection)
                await receiver.receive(connection, self._import_lock)
        except TokenmillError as error:
            if receiver is None:
                _log.warning("A connection for KV pages was turned away. %s", error)
            else:
                receiver.fail(str(error))
        finally:
            if receiver is not None:
                receiver.fail("The decoder has stopped receiving.")

    async def _receiver_of(self, connection: Connection) -> Receiver:
        task = asyncio.current_task()
        assert task is not None
        self._unauthenticated[task] = None
        try:
            handshake = connection.authenticate(self._secret, is_decoder=True)
            await asyncio.wait_for(handshake, _HANDSHAKE_SECONDS)
        except asyncio.TimeoutError:
            raise TransferError(f"Its handshake took over {_HANDSHAKE_SECONDS} seconds.") from None
        finally:
            del self._unauthenticated[task]
        receiver = self.expected.pop(await connection.receive(), None)
        if receiver is None or receiver.is_over.is_set():
            raise TransferError("The ticket has been used, or the decoder no longer waits for it.")
        receiver.task = task
        return receiver
