"""A rank other than 0, which does what the leader says until that is gone."""

import hashlib
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from tokenmill.contracts.backend import Backend, Capacity, NativeExecutor, WeightSource
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import ModelLoadError, TokenmillError
from tokenmill.contracts.progress import readable_size
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.batches import receive_batch
from tokenmill.parallel.link import Link, RankError
from tokenmill.parallel.sharding import Shard, shard_of
from tokenmill.parallel.star import Star

Models = Mapping[str, tuple[ModelPlan, WeightSource]]
Opener = Callable[[dict[str, Any]], tuple[Backend, Models]]
"""Given the leader's order."""

SECONDS_A_LOOK = 0.5
_VECTORS_COMPARED = 8


def identity_of(backend: Backend, plan: ModelPlan, weights: WeightSource) -> dict[str, str]:
    """Ranks that differ in any of these would give wrong results, and no error."""
    vectors = [name for name, spec in plan.weights.items() if spec.columns is None]
    matrices = [name for name, spec in plan.weights.items() if spec.columns is not None]
    model = hashlib.sha256(
        repr((plan.programs, [weights.parts(name) for name in matrices])).encode()
    )
    for name in vectors[-_VECTORS_COMPARED:]:
        model.update(weights.vector(name).tobytes())
    for name in (matrices[len(matrices) // 2], matrices[-1]):
        model.update(next(weights.parts(name)[0].slabs()).codes.tobytes())
    return {
        "its version of tokenmill": version("tokenmill"),
        "its device or instruction set (see TOKENMILL_ISA)": backend.kernels,
        "its model": model.hexdigest(),
    }


def own_batch(batch: Batch, shard: Shard) -> Batch:
    if batch.features is None:
        return batch
    return replace(batch, features=np.ascontiguousarray(batch.features[:, shard.feature_columns]))


def work(link: Link, open_models: Opener) -> None:
    """Returns when the leader has ended. In the middle of a long load, that ends the process."""
    is_done = threading.Event()
    try:
        order = link.receive(may_take_long=True)
        shares = order["shared"] is not None and os.access(order["shared"], os.W_OK)
        if shares:
            link.share_memory(order["shared"], is_leader=False)
        link.send({"shares": shares})
        threading.Thread(target=_end_with_leader, args=(link, is_done), daemon=True).start()
        star = Star([link], order["rank"], order["size"], order["share_host"])
        _Worker(star, *open_models(order)).obey()
    except RankError:
        return
    except Exception as error:
        link.send_failure(str(error) if isinstance(error, TokenmillError) else repr(error))
        raise
    finally:
        is_done.set()
        link.close()


def _end_with_leader(link: Link, is_done: threading.Event) -> None:
    while not is_done.wait(SECONDS_A_LOOK):
        if not link.is_open and not is_done.wait(2 * SECONDS_A_LOOK):
            os._exit(1)


class _Worker:
    def __init__(self, star: Star, backend: Backend, models: Models) -> None:
        self._star = star
        (self._link,) = star.links
        self._backend = backend
        self._models = models
        self._loaded: dict[str, tuple[Shard, NativeExecutor]] = {}

    def obey(self) -> None:
        link = self._link
        while True:
            command = link.receive(may_take_long=True)
            if command["do"] == "load":
                self._load(command["role"], Capacity(**command["capacity"]))
                continue
            shard, executor = self._loaded[command["role"]]
            if command["do"] == "run":
                executor.forward(own_batch(receive_batch(link, command), shard))
            elif command["do"] == "export":
                page = executor.export_page(command["group"], command["page"])
                link.send_array(np.frombuffer(page, np.uint8))
            else:
                data = link.receive_array(np.uint8).data
                executor.import_page(command["group"], command["page"], data)

    def _load(self, role: str, capacity: Capacity) -> None:
        backend, star, (plan, weights) = self._backend, self._star, self._models[role]
        shard = shard_of(plan, weights, star.rank, star.size)
        footprint = backend.footprint(shard.plan, shard.weights, capacity)
        needed = footprint.weights + footprint.buffers + footprint.of_state(capacity.pages)
        if needed > (available := backend.available_memory()):
            raise ModelLoadError(
                f"It needs {readable_size(needed)}, and has {readable_size(available)}. "
                "Set a lower max_total_sequence_length, or use more ranks."
            )
        self._link.send(identity_of(backend, plan, weights))
        star.announce(None)
        self._loaded[role] = shard, backend.load(shard.plan, shard.weights, capacity, star)
        self._link.send("It is loaded.")
