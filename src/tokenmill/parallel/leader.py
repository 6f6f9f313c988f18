"""Rank 0, which has the engine, and makes all the ranks look like one back end."""

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from tokenmill.backends import host
from tokenmill.contracts.backend import Backend, Capacity, Footprint, NativeExecutor, WeightSource
from tokenmill.contracts.batch import F32, Batch
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.batches import send_batch
from tokenmill.parallel.launch import Launcher, Started, connect_ranks
from tokenmill.parallel.link import SHARED_BYTES, Link, RankError
from tokenmill.parallel.sharding import Shard, shard_of
from tokenmill.parallel.star import Star
from tokenmill.parallel.worker import SECONDS_A_LOOK, identity_of, own_batch

logger = logging.getLogger(__name__)


class Ranks:
    """They are started by the first load."""

    def __init__(
        self, local: Backend, size: int, launcher: Launcher, order: Mapping[str, Any]
    ) -> None:
        """`order` tells the others what to open."""
        self.local = local
        self.size = size
        self.memories = size if local.has_own_memory or not launcher.is_local else 1
        self.cpus = host.cpus_of_rank(0) if launcher.is_local else None
        self._launcher = launcher
        self._order = order
        self._star: Star | None = None
        self._started = Started()
        self._is_closed = threading.Event()

    def star(self) -> Star:
        if self._star is None:
            links, self._started = connect_ranks(self._launcher, self.size - 1)
            self._star = Star(links, 0, self.size, all(link.is_local for link in links))
            for rank, link in enumerate(links, 1):
                place = {"rank": rank, "size": self.size, "share_host": self._star.share_host}
                self._greet(link, {**self._order, **place, "is_local": self._launcher.is_local})
        return self._star

    def watch(self, on_loss: Callable[[str], None]) -> None:
        """A rank may be lost while the engine is idle, or while it waits on a GPU."""

        def look() -> None:
            while not self._is_closed.wait(SECONDS_A_LOOK):
                lost = [link.peer for link in self.star().links if not link.is_open]
                if lost and not self._is_closed.is_set():
                    on_loss(f"{lost[0]} is lost.")
                    self.close()

        threading.Thread(target=look, name="tokenmill-ranks", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        if self._star is not None:
            self._star.close()
        self._started.stop()

    def _greet(self, link: Link, order: dict[str, Any]) -> None:
        """The file has a name only until both have mapped it, so no crash can leave it behind."""
        folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
        with tempfile.NamedTemporaryFile(prefix="tokenmill-", dir=folder) as file:
            has_room = link.is_local and _reserve(file.fileno())
            link.send(order | {"shared": file.name if has_room else None})
            if link.receive()["shares"]:
                link.share_memory(file.name, is_leader=True)


def _reserve(descriptor: int) -> bool:
    """A container's shared memory may be small, and running out of it later would be fatal."""
    status = os.fstatvfs(descriptor)
    os.ftruncate(descriptor, 2 * SHARED_BYTES)
    return status.f_bavail * status.f_frsize >= 16 * SHARED_BYTES


class ShardedBackend:
    """Sizes are of all ranks together. Where each has its own memory, all count as the fullest."""

    is_software = False

    def __init__(self, ranks: Ranks, role: str | None) -> None:
        """`role` names the model to the other ranks. Without one, it stays whole on the leader."""
        self._ranks = ranks
        self._role = role
        self.description = f"{ranks.size} ranks of {ranks.local.description}"
        self.kernels = ranks.local.kernels
        self.arithmetic = f"{ranks.size} ranks of {ranks.local.arithmetic}"
        self.has_own_memory = ranks.local.has_own_memory

    def available_memory(self) -> int:
        return self._ranks.memories * self._ranks.local.available_memory()

    def refusal(self, plan: ModelPlan) -> str | None:
        return self._ranks.local.refusal(plan)

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        ranks = self._ranks
        shards = [Shard(plan, weights, slice(None))]
        if self._role is not None:
            shards = [shard_of(plan, weights, rank, ranks.size) for rank in range(ranks.size)]
        each = [ranks.local.footprint(shard.plan, shard.weights, capacity) for shard in shards]
        table = np.array([[one.weights, one.buffers, *one.pages] for one in each])
        totals = table.sum(axis=0) if ranks.memories == 1 else ranks.memories * table.max(axis=0)
        weight_bytes, buffers, *pages = totals.tolist()
        return Footprint(weight_bytes, buffers, tuple(pages))

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: object = None
    ) -> NativeExecutor:
        ranks = self._ranks
        if self._role is None:
            return ranks.local.load(plan, weights, capacity)
        try:
            star, identity = ranks.star(), identity_of(ranks.local, plan, weights)
            star.announce({"do": "load", "role": self._role, "capacity": asdict(capacity)})
            for link in star.links:
                if differing := [
                    key
                    for key, value in link.receive(may_take_long=True).items()
                    if identity[key] != value
                ]:
                    raise ModelLoadError(f"{link.peer} differs from the leader in {differing[0]}.")
            star.announce("All are alike.")
            shard = shard_of(plan, weights, 0, ranks.size)
            if shard.plan.state == plan.state:
                logger.warning(
                    "The heads of this model do not divide among %d ranks, so each rank holds "
                    "the whole KV cache. Fewer ranks may be faster.",
                    ranks.size,
                )
            with host.pinned(ranks.cpus):
                own = ranks.local.load(shard.plan, shard.weights, capacity, star)
            for link in star.links:
                link.receive(may_take_long=True)
        except RankError as error:
            raise ModelLoadError(str(error)) from None
        return _ShardedExecutor(ranks, self._role, shard, own, len(plan.state))


class _ShardedExecutor:
    def __init__(
        self, ranks: Ranks, role: str, shard: Shard, own: NativeExecutor, groups: int
    ) -> None:
        self._ranks = ranks
        self._links = ranks.star().links
        self._role = role
        self._shard = shard
        self._own = own
        self._page_sizes = [list(map(len, self._exports(group, 0))) for group in range(groups)]

    def forward(self, batch: Batch) -> F32:
        with self._together(batch) as own:
            return self._own.forward(own)

    def step(self, batch: Batch, how: SampleRows) -> Records:
        with self._together(batch) as own:
            return self._own.step(own, how)

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        return self._own.encode(program, batch, seconds)

    def tapped(self, batch: Batch) -> F32:
        return self._own.tapped(batch)

    def export_page(self, group: int, page: int) -> memoryview:
        return memoryview(b"".join(self._exports(group, page)))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        own, *others = np.split(
            np.frombuffer(data, np.uint8), np.cumsum(self._page_sizes[group])[:-1]
        )
        self._own.import_page(group, page, own.data)
        for link, piece in zip(self._links, others, strict=True):
            link.send({"do": "import", "role": self._role, "group": group, "page": page})
            link.send_array(piece)

    def _exports(self, group: int, page: int) -> list[memoryview]:
        self._ranks.star().announce(
            {"do": "export", "role": self._role, "group": group, "page": page}
        )
        others = [link.receive_array(np.uint8).data for link in self._links]
        return [self._own.export_page(group, page), *others]

    @contextlib.contextmanager
    def _together(self, batch: Batch) -> Iterator[Batch]:
        for link in self._links:
            send_batch(link, {"do": "run", "role": self._role}, batch)
        with host.pinned(self._ranks.cpus):
            yield own_batch(batch, self._shard)
