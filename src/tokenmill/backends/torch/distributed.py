"""The all-reduce between ranks, over NCCL on GPUs and over gloo otherwise."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as distributed

from tokenmill.backends.torch.target import Target
from tokenmill.config.stall_timeout import stall_seconds
from tokenmill.contracts.backend import Peers


def interface_of(host: str) -> str | None:
    """The network interface that has this address. IPv6 addresses may end in %zone."""
    wanted = host.removeprefix("::ffff:").partition("%")[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address.partition("%")[0] == wanted for own in addresses):
            return str(name)
    return None


class ProcessGroup:
    """The group is private, so that several models and the host program can each have theirs."""

    def __init__(self, peers: Peers, target: Target) -> None:
        self._stall_seconds = timedelta(seconds=stall_seconds())
        self._folder = tempfile.TemporaryDirectory(prefix="tokenmill-ranks-")
        store = self._store(peers)
        if target.is_cuda:
            # By default, a failure would end the process, and its other models.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
            if (interface := interface_of(peers.host)) is not None:
                # NCCL would take the first interface, which the other ranks may not reach.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = self._stall_seconds
            self._group = distributed.ProcessGroupNCCL(store, peers.rank, peers.size, options)
        else:
            gloo = distributed.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=peers.host)]
            options._timeout = self._stall_seconds
            self._group = gloo(store, peers.rank, peers.size, options)
        # The card would go on waiting for a rank that is dead.
        peers.on_close(self._group.abort)

    def all_reduce(self, x: torch.Tensor) -> None:
        self._group.allreduce([x]).wait()

    def _store(self, peers: Peers) -> "distributed.Store":
        """Ranks on one host meet in a file, since torch's server would listen to anyone."""
        if peers.share_host:
            return distributed.FileStore(
                peers.announce(str(Path(self._folder.name, "store"))), peers.size
            )
        if peers.rank == 0:
            store = distributed.TCPStore(
                peers.host, 0, peers.size, True, self._stall_seconds, wait_for_workers=False
            )
            peers.announce([peers.host, store.port])
            return store
        return distributed.TCPStore(*peers.announce(None), peers.size, False, self._stall_seconds)
