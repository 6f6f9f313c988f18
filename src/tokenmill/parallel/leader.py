"""The first rank of a tensor-parallel group, which makes all its ranks look like one back end."""

import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from tokenmill.contracts.backend import (
    Backend,
    Capacity,
    Footprint,
    NativeExecutor,
    WeightSource,
    chunk_tokens_of,
)
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan
from tokenmill.native import _native
from tokenmill.parallel.group import RankGroup
from tokenmill.parallel.identity import identity_of
from tokenmill.parallel.launch import Joined
from tokenmill.parallel.link import RankError
from tokenmill.parallel.messages import Message, batch_message, receive_message, send_message
from tokenmill.parallel.sharding import Shard, shard_of
from tokenmill.parallel.stages import Span
from tokenmill.parallel.worker import POLL_SECONDS, own_batch
from tokenmill.system import host

logger = logging.getLogger(__name__)


class Ranks:
    """The ranks of one tensor-parallel group, seen from rank 0. The first load connects them."""

    def __init__(
        self, local: Backend, size: int, connect: Callable[[], Joined], order: Mapping[str, Any]
    ) -> None:
        """`order` tells the others what to open. Its "number" is this rank's among all stages."""
        self.local = local
        self.size = size
        self.memories = size if local.has_own_memory or not order["is_local"] else 1
        """How many separate memories the ranks have: one each, or one host's for all."""
        self.cpus = host.cpus_of_rank(order["number"]) if order["is_local"] else None
        self._connect = connect
        self._order = order
        self._group: RankGroup | None = None
        self._is_closed = threading.Event()

    def group(self) -> RankGroup:
        if self._group is None:
            joined = self._connect()
            share_host = all(link.is_local for link in joined.links)
            self._group = RankGroup(joined.links, 0, self.size, share_host, joined.token)
            self._group.on_close(joined.stop)
            for rank, link in enumerate(joined.links, 1):
                place = {"rank": rank, "size": self.size, "share_host": share_host}
                number = self._order["number"] + rank
                link.send({**self._order, **place, "do": "shard", "number": number})
        return self._group

    def loss(self) -> str | None:
        """What has become of a rank that is gone, if one is."""
        return next((link.close_reason() for link in self.group().links if not link.is_open), None)

    def watch(self, on_loss: Callable[[str], None]) -> None:
        """Polls for a lost rank, which may go while the engine is idle or in an all-reduce."""

        def look() -> None:
            while not self._is_closed.wait(POLL_SECONDS):
                if (loss := self.loss()) is not None and not self._is_closed.is_set():
                    on_loss(loss)
                    self.close()

        threading.Thread(target=look, name="tokenmill-ranks", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        if self._group is not None:
            self._group.close()


class ShardedBackend:
    """A back end over all ranks of a group.

    Sizes are totals over the ranks. With separate memories, each rank counts as the largest one.
    """

    is_software = False

    def __init__(self, ranks: Ranks, role: str | None, span: Span | None = None) -> None:
        """`role` names the model to the other ranks. Without one, it stays whole on the leader.

        With a `span`, it loads that pipeline stage of the model.
        """
        self._span = span
        self._ranks = ranks
        self._role = role
        self.description = f"{ranks.size} ranks of {ranks.local.description}"
        self.kernels = ranks.local.kernels
        self.arithmetic = f"{ranks.size} ranks of {ranks.local.arithmetic}"
        self.has_own_memory = ranks.local.has_own_memory
        self.chunk_tokens = chunk_tokens_of(ranks.local)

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
            group = ranks.group()
            identity = identity_of(plan, weights, ranks.local)
            command = {"do": "load", "role": self._role, "span": self._span, "identity": identity}
            for link in group.links:
                send_message(link, Message(command | {"capacity": asdict(capacity)}))
            for link in group.links:
                link.receive(may_take_long=True)
            group.announce("All are alike.")
            shard = shard_of(plan, weights, 0, ranks.size)
            if shard.plan.state == plan.state and any(state.layers for state in plan.state):
                logger.warning(
                    "The heads of this model do not divide among %d ranks, so each rank holds "
                    "the whole KV cache. Fewer ranks may be faster.",
                    ranks.size,
                )
            with host.pinned(ranks.cpus):
                own = ranks.local.load(shard.plan, shard.weights, capacity, group)
            for link in group.links:
                link.receive(may_take_long=True)
        except RankError as error:
            raise ModelLoadError(str(error)) from None
        return _ShardedExecutor(ranks, self._role, shard, own, len(plan.state))


class _ShardedExecutor:
    def __init__(
        self, ranks: Ranks, role: str, shard: Shard, own: NativeExecutor, groups: int
    ) -> None:
        self._ranks = ranks
        self._links = ranks.group().links
        self._role = role
        self._shard = shard
        self._own = own
        self._page_sizes = [list(map(len, self._exports(group, 0))) for group in range(groups)]

    def forward(self, batch: Batch) -> F32:
        with self._together(batch) as own:
            return self._own.forward(own)

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        with self._together(batch) as own:
            return self._own.step(own, sampling)

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        if program != self._shard.plan.chief_program:
            return (yield from self._own.encode(program, batch, seconds))
        self._tell(batch_message({"do": "encode", "role": self._role}, batch))
        run, is_wanted = self._own.encode(program, batch, seconds), True
        while True:
            try:
                with self._in_step():
                    next(run)
            except StopIteration as finished:
                rows: F32 = finished.value
                return rows
            try:
                if is_wanted:
                    yield
            except GeneratorExit:  # The other ranks cannot stop halfway, so the run goes on.
                is_wanted = False

    def tapped(self, batch: Batch) -> F32:
        return self._own.tapped(batch)

    def export_page(self, group: int, page: int) -> memoryview:
        return memoryview(b"".join(self._exports(group, page)))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        own, *others = np.split(
            np.frombuffer(data, np.uint8), np.cumsum(self._page_sizes[group])[:-1]
        )
        self._own.import_page(group, page, own.data)
        command = {"do": "import", "role": self._role, "group": group, "page": page}
        for link, piece in zip(self._links, others, strict=True):
            send_message(link, Message(command, {"page": piece}))

    def _exports(self, group: int, page: int) -> list[memoryview]:
        self._tell(Message({"do": "export", "role": self._role, "group": group, "page": page}))
        others = [receive_message(link).arrays["page"].data for link in self._links]
        return [self._own.export_page(group, page), *others]

    def _tell(self, message: Message) -> None:
        for link in self._links:
            send_message(link, message)

    @contextlib.contextmanager
    def _together(self, batch: Batch) -> Iterator[Batch]:
        self._tell(batch_message({"do": "run", "role": self._role}, batch))
        with self._in_step():
            yield own_batch(batch, self._shard)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        try:
            with host.pinned(self._ranks.cpus):
                yield
        except _native.PeerLost as error:
            raise RankError(self._ranks.loss() or str(error)) from None
