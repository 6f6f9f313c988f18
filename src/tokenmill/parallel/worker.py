"""A tensor-parallel rank other than 0, which does what its leader says until that is gone."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.contracts.backend import Backend, Capacity, Footprint, NativeExecutor, WeightSource
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import ModelLoadError, TokenmillError
from tokenmill.ir.plan import ModelPlan
from tokenmill.native import _native
from tokenmill.parallel.group import RankGroup
from tokenmill.parallel.identity import identity_of, require_same
from tokenmill.parallel.link import Link, RankError
from tokenmill.parallel.messages import Message, batch_of, receive_message, send_message
from tokenmill.parallel.sharding import Shard, shard_of
from tokenmill.parallel.stages import stage_of
from tokenmill.system.progress import readable_size

Models = Mapping[str, tuple[ModelPlan, WeightSource]]
"""The target and any draft, by role."""

POLL_SECONDS = 0.5


def own_batch(batch: Batch, shard: Shard) -> Batch:
    if batch.features is None:
        return batch
    return replace(batch, features=np.ascontiguousarray(batch.features[:, shard.feature_columns]))


def require_room(available: int, footprint: Footprint, capacity: Capacity) -> None:
    if (needed := footprint.total(capacity.pages)) > available:
        raise ModelLoadError(
            f"It needs {readable_size(needed)}, and has {readable_size(available)}. "
            "Set a lower max_total_sequence_length, or use more ranks."
        )


@contextlib.contextmanager
def following(leader: Link) -> Iterator[None]:
    """Reports failures to the leader. If that is gone during a long load, ends the process."""
    is_done = threading.Event()

    def end_with_leader() -> None:
        while not is_done.wait(POLL_SECONDS):
            if not leader.is_open and not is_done.wait(2 * POLL_SECONDS):
                os._exit(1)

    threading.Thread(target=end_with_leader, daemon=True).start()
    try:
        yield
    except (RankError, _native.PeerLost) as error:
        leader.send_failure(str(error))
    except Exception as error:
        leader.send_failure(str(error) if isinstance(error, TokenmillError) else repr(error))
        raise
    finally:
        is_done.set()
        leader.close()


def hold_shards(
    leader: Link,
    order: dict[str, Any],
    token: str,
    backend: Backend,
    models: Models,
    memory: int | None,
) -> None:
    """Loads and runs shards as the leader says. `memory` is the most bytes that one may take."""
    group = RankGroup([leader], order["rank"], order["size"], order["share_host"], token)
    loaded: dict[str, tuple[Shard, NativeExecutor]] = {}
    while True:
        message = receive_message(leader, may_take_long=True)
        command, role = message.header, message.header["role"]
        if command["do"] == "load":
            loaded[role] = _load(group, command, backend, *models[role], memory)
            continue
        shard, executor = loaded[role]
        if command["do"] == "run":
            executor.forward(own_batch(batch_of(message), shard))
        elif command["do"] == "encode":
            for _ in executor.encode(shard.plan.chief_program, batch_of(message), math.inf):
                pass
        elif command["do"] == "export":
            page = executor.export_page(command["group"], command["page"])
            send_message(leader, Message({}, {"page": np.frombuffer(page, np.uint8)}))
        else:
            executor.import_page(command["group"], command["page"], message.arrays["page"].data)


def _load(
    group: RankGroup,
    command: dict[str, Any],
    backend: Backend,
    plan: ModelPlan,
    weights: WeightSource,
    memory: int | None,
) -> tuple[Shard, NativeExecutor]:
    (leader,), capacity = group.links, Capacity(**command["capacity"])
    if command["span"] is not None:
        plan = stage_of(plan, command["span"])
    require_same(command["identity"], identity_of(plan, weights, backend))
    shard = shard_of(plan, weights, group.rank, group.size)
    available = backend.available_memory()
    available = min(available, memory or available)
    require_room(available, backend.footprint(shard.plan, shard.weights, capacity), capacity)
    leader.send("It is alike.")
    group.announce(None)
    executor = backend.load(shard.plan, shard.weights, capacity, group)
    leader.send("It is loaded.")
    return shard, executor
