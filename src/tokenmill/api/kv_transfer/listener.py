"""The decoder's port, at which prefill workers deliver."""

import asyncio
import ipaddress
import logging
import socket
from weakref import WeakValueDictionary

from tokenmill.api.kv_transfer.connection import Connection
from tokenmill.api.kv_transfer.reception import Reception
from tokenmill.contracts.errors import ConfigError, TokenmillError, TransferError

logger = logging.getLogger(__name__)

# A further connection displaces the oldest of these, so strangers cannot use up the descriptors.
_MOST_UNAUTHENTICATED = 128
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
        self.expected: WeakValueDictionary[str, Reception] = WeakValueDictionary()
        """By their ids. Each takes one connection."""
        self._secret = secret
        self._import_turn = asyncio.Lock()
        self._unauthenticated: dict[asyncio.Task[None], None] = {}
        self._tasks = {asyncio.create_task(self._accept())}

    async def close(self) -> None:
        for reception in list(self.expected.values()):
            reception.fail("The decoder is closing.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                accepted, (host, *_) = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError as error:
                logger.warning("A connection for KV pages could not be accepted: %s", error)
                await asyncio.sleep(_SECONDS_AFTER_FAILED_ACCEPT)
                continue
            if len(self._unauthenticated) >= _MOST_UNAUTHENTICATED:
                next(iter(self._unauthenticated)).cancel()
            connection = Connection(accepted, f"The prefill worker at {host}")
            task = asyncio.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)  # The task starts, and a flood does not hold the event loop.

    async def _serve(self, connection: Connection) -> None:
        reception = None
        try:
            with connection.closing():
                reception = await self._reception_of(connection)
                await reception.receive(connection, self._import_turn)
        except TokenmillError as error:
            if reception is None:
                logger.warning("A connection for KV pages was turned away. %s", error)
            else:
                reception.fail(str(error))
        finally:
            if reception is not None:
                reception.fail("The decoder has stopped receiving.")

    async def _reception_of(self, connection: Connection) -> Reception:
        task = asyncio.current_task()
        assert task is not None
        self._unauthenticated[task] = None
        try:
            await connection.authenticate(self._secret, is_decoder=True)
        finally:
            del self._unauthenticated[task]
        reception = self.expected.pop(await connection.receive(), None)
        if reception is None or reception.is_over.is_set():
            raise TransferError("The ticket has been used, or the decoder no longer waits for it.")
        reception.receiver = task
        return reception
