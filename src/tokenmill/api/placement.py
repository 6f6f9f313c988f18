"""Where a model runs: on which device, and over how many ranks and pipeline stages."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill.api.config import rank_count
from tokenmill.api.sizing import memory_share, modest_limits
from tokenmill.backends import host
from tokenmill.backends.select import chosen_device, open_backend
from tokenmill.contracts.backend import Backend, Footprint, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.launch import Launcher, local_launcher, waiting_launcher
from tokenmill.parallel.leader import Ranks, ShardedBackend
from tokenmill.parallel.partition import block_edges
from tokenmill.parallel.pipeline import Pipeline
from tokenmill.parallel.pipeline_backend import PipelineBackend
from tokenmill.scheduler.scheduler import SchedulerLimits

if TYPE_CHECKING:
    from tokenmill.api.runnable import LoadOptions


logger = logging.getLogger(__name__)

_WITHOUT_STAGES = ("reference", "vulkan", "metal")
_WITHOUT_SHARDS = (*_WITHOUT_STAGES, "mps")


class Placement(NamedTuple):
    target: Backend
    """Of a pipeline, only the leader's device, until `with_stages` has cut the model."""
    draft: Backend
    ranks: Ranks | Pipeline | None = None


def place(options: "LoadOptions", plan: ModelPlan) -> Placement:
    device = chosen_device(options.device, options.threads)
    if rank_count(options.config) > 1:
        return _place_on_ranks(options, plan, device)
    backend = open_backend(device, options.threads)
    if (refused := backend.refusal(plan)) is not None:
        if options.device != "auto":
            raise ModelLoadError(f"The device {device} cannot run {refused}. Use another device.")
        backend = open_backend(_cpu_instead(device, refused), options.threads)
    return Placement(backend, backend)


def with_stages(
    placement: Placement,
    options: "LoadOptions",
    plan: ModelPlan,
    weights: WeightSource,
    add_draft: Callable[[Footprint, SchedulerLimits], Footprint],
    budget: Callable[[ModelPlan], int] | None,
) -> Backend:
    """The target's back end. A first stage shares its memory, or `budget`, with a draft."""
    if not isinstance(pipeline := placement.ranks, Pipeline):
        return placement.target
    limits, share = modest_limits(options.config, plan), memory_share(options.config)
    draft = add_draft(Footprint(0, 0, (0,) * len(plan.state)), limits).total(limits.capacity.pages)

    def own_room(available: int) -> int:
        if budget is None or pipeline.local.has_own_memory:
            return int(share * available) - draft
        return budget(plan) - draft

    return PipelineBackend(pipeline, plan, weights, limits.capacity, share, own_room)


def refuse_for_rank(device: str) -> None:
    """For the device that a joining rank has chosen for itself."""
    if (kind := device.partition(":")[0]) in _WITHOUT_STAGES:
        raise ConfigError(f"A rank needs cpu, cuda, rocm or torch-cpu, not {kind}.")


def _cpu_instead(device: str, refused: str) -> str:
    logger.warning("The device %s cannot run %s, so this model runs on the CPU.", device, refused)
    return "cpu"


def _place_on_ranks(options: "LoadOptions", plan: ModelPlan, device: str) -> Placement:
    """Nothing is started yet."""
    config = options.config
    shards, stages = config.tensor_parallel_shards or 1, config.pipeline_parallel_stages or 1
    feature = "Tensor parallelism" if shards > 1 else "Pipeline parallelism"
    if plan.task != "generate" or plan.source is not None:
        raise ConfigError(f"{feature} needs a decoder that generates text.")
    if options.lora and shards > 1:
        raise ConfigError("lora does not go with tensor parallelism. Merge the adapter with PEFT.")
    block_edges(plan, stages)  # Refuses too many stages before any host waits.
    if (kind := device.partition(":")[0]) in (_WITHOUT_SHARDS if shards > 1 else _WITHOUT_STAGES):
        if options.device != "auto":
            raise ConfigError(f"{feature} needs cpu, cuda, rocm or torch-cpu, not {kind}.")
        device = _cpu_instead(device, "ranks")

    launcher = options.rank_launcher or local_launcher("tokenmill.api.rank_main")
    if config.tensor_parallel_address is not None:
        launcher = waiting_launcher(config.tensor_parallel_address)
    order = _order(options, device, launcher)
    local = open_backend(device, order["threads"])
    draft_role = "draft" if config.shard_draft_model else None
    if stages == 1:
        ranks = Ranks(local, shards, lambda: launcher.take(shards - 1), order)
        return Placement(ShardedBackend(ranks, "target"), ShardedBackend(ranks, draft_role), ranks)
    pipeline = Pipeline(local, stages, shards, launcher, order)
    first = pipeline.first_stage
    return Placement(local, local if first is None else ShardedBackend(first, draft_role), pipeline)


def _order(options: "LoadOptions", device: str, launcher: Launcher) -> dict[str, Any]:
    """What the other ranks need in order to open the same model."""
    config, size, threads = options.config, rank_count(options.config), options.threads
    kind, _, index = device.partition(":")
    if launcher.is_local and kind in ("cpu", "torch-cpu"):
        threads = threads or max(1, host.thread_budget().count // size)
    elif launcher.is_local and kind in ("cuda", "rocm"):
        open_backend(f"{kind}:{int(index or 0) + size - 1}", threads)  # The last must be there too.
    alone = replace(
        config,
        tensor_parallel_shards=None,
        pipeline_parallel_stages=None,
        tensor_parallel_address=None,
        shard_draft_model=False,
        kv_cache_host_size=None,
        kv_cache_dir=None,
        kv_cache_dir_size=None,
        kv_cache_url=None,
    )
    return {
        "config": json.loads(alone.asjson(with_secrets=True)),
        "device": device,
        "threads": threads,
        "quantization": options.quantization,
        "lora": {name: os.fspath(path) for name, path in options.lora.items()},
        "is_local": launcher.is_local,
        "number": 0,
    }
