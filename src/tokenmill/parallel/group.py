"""The ranks that split one program's matrices among them, as one of them sees the others."""

import contextlib
import mmap
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenmill.config.stall_timeout import stall_seconds
from tokenmill.native import _native
from tokenmill.parallel.launch import connect_to_rank, invite
from tokenmill.parallel.link import Link
from tokenmill.system.files import open_movable
from tokenmill.system.processes import shared_memory_folder


class RankGroup:
    """Rank 0 has a link to each other rank, and they have one to it."""

    def __init__(
        self, links: Sequence[Link], rank: int, size: int, share_host: bool, token: str
    ) -> None:
        self.links = links
        self.rank = rank
        self.size = size
        self.share_host = share_host
        self.host = links[0].own_host
        self._token = token
        self._communicator: _native.Communicator | None = None
        self._on_close: list[Callable[[], None]] = []

    def on_close(self, action: Callable[[], None]) -> None:
        self._on_close.append(action)

    def close(self) -> None:
        for link in self.links:
            link.close()
        actions, self._on_close = self._on_close, []
        for action in actions:
            action()

    def announce(self, value: Any) -> Any:
        if self.rank > 0:
            return self.links[0].receive(may_take_long=True)
        for link in self.links:
            link.send(value)
        return value

    def communicator(self) -> _native.Communicator:
        if self._communicator is None:
            shared = self._over_shared_memory() if self.share_host else None
            self._communicator = shared or self._over_sockets()
            self.on_close(self._communicator.abort)
        return self._communicator

    def _gather(self, value: Any) -> list[Any]:
        """Every rank gets the values of all, in the order of the ranks."""
        if self.rank > 0:
            self.links[0].send(value)
            values: list[Any] = self.announce(None)
            return values
        values = [value, *(link.receive(may_take_long=True) for link in self.links)]
        self.announce(values)
        return values

    def _over_shared_memory(self) -> _native.Communicator | None:
        """None if a rank cannot map the memory, as in containers that share only the network."""
        size, memory = _native.SharedMemoryCommunicator.bytes_for(self.size), None
        # The file has a name only until all have mapped it, so that no crash leaves it behind.
        with contextlib.ExitStack() as cleanup:
            path = self.announce(_shared_file(size, cleanup) if self.rank == 0 else None)
            if path is not None:
                with contextlib.suppress(OSError), open(path, "r+b", opener=open_movable) as file:
                    memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
            if not all(self._gather(memory is not None)) or memory is None:
                return None
        return _native.SharedMemoryCommunicator(self.rank, self.size, stall_seconds(), memory)

    def _over_sockets(self) -> _native.Communicator:
        """The links to rank 0 serve as they are. Each other rank invites those after it."""
        links = dict(enumerate(self.links, 1)) if self.rank == 0 else {0: self.links[0]}
        for host in range(1, self.size - 1):
            if self.rank == host:
                guests = invite(self.host, self._token, self.size - 1 - host, self._share_address)
                links |= {guest.receive(): guest for guest in guests}
                continue
            address = self._gather(None)[host]
            if self.rank > host:
                links[host] = connect_to_rank(address, self._token, f"Rank {host}")
                links[host].send(self.rank)
        for link in links.values():
            self.on_close(link.close)
        sockets = [links[rank].fileno() if rank in links else -1 for rank in range(self.size)]
        return _native.SocketCommunicator(self.rank, stall_seconds(), sockets)

    def _share_address(self, address: str) -> None:
        self._gather(address)


def _shared_file(size: int, cleanup: contextlib.ExitStack) -> str | None:
    """A file to map. It is filled now, since running out of shared memory later would be fatal."""
    folder = shared_memory_folder()
    try:
        file = cleanup.enter_context(
            tempfile.NamedTemporaryFile(prefix="tokenmill-", dir=folder, buffering=0)  # noqa: SIM115
        )
        return file.name if file.write(bytes(size)) == size else None
    except OSError:
        return None
