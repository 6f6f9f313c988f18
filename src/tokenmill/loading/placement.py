"""Where a model runs: on which device, and over how many ranks and pipeline stages."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.select import chosen_device, open_backend
from tokenmill.config.engine import for_one_process, rank_count, split_settings
from tokenmill.contracts.backend import Backend, Footprint, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import MemoryQuota, memory_limit, memory_share, modest_limits
from tokenmill.loading.splitting import split_as_asked
from tokenmill.parallel.launch import Launcher, local_launcher, waiting_launcher
from tokenmill.parallel.leader import Ranks, ShardedBackend
from tokenmill.parallel.partition import block_edges
from tokenmill.parallel.pipeline import Pipeline
from tokenmill.parallel.pipeline_backend import PipelineBackend
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.system import host

logger = logging.getLogger(__name__)

_WITHOUT_STAGES = ("reference", "vulkan", "metal")
_WITHOUT_SHARDS = (*_WITHOUT_STAGES, "mps")


class Placement(NamedTuple):
    """The back ends of the target and of its draft model, and the other ranks' processes."""

    target: Backend
    """For a pipeline it is only the leader's device, until `with_stages` has cut the model."""
    draft: Backend
    ranks: Ranks | Pipeline | None = None


def place(options: LoadOptions, plan: ModelPlan) -> Placement:
    """With the device `auto`, a model that the best device cannot run goes to the CPU."""
    config, device = options.config, chosen_device(options.device, options.device_threads)
    if rank_count(config) > 1:
        return _place_on_ranks(options, plan, device)
    if config.gpu_layers == 0:
        device = "cpu"
    elif _is_cpu(device) and (split := split_settings(config)):
        logger.warning("%s has no effect: the model runs on the CPU.", split[0])
    threads = options.threads if _is_cpu(device) else options.device_threads
    backend = open_backend(device, threads, config.batch_invariant)
    if (refused := backend.refusal(plan)) is not None:
        if options.device != "auto":
            raise ModelLoadError(f"The device {device} cannot run {refused}. Use another device.")
        backend = open_backend(_cpu_instead(device, refused), options.threads)
    return Placement(backend, backend)


def with_stages(
    placement: Placement,
    options: LoadOptions,
    plan: ModelPlan,
    weights: WeightSource,
    add_draft: Callable[[Footprint, SchedulerLimits], Footprint],
    quota: MemoryQuota | None,
) -> Backend:
    """The target's back end, cut as the options say. A first stage leaves room for drafts."""
    if split_settings(options.config) and not isinstance(placement.target, CpuBackend):
        return split_as_asked(options.config, placement.target, plan, options.threads)
    if not isinstance(pipeline := placement.ranks, Pipeline):
        return placement.target
    limits, share = modest_limits(options.config, plan), memory_share(options.config)
    draft = add_draft(Footprint(0, 0, (0,) * len(plan.state)), limits).total(limits.capacity.pages)

    def own_room(available: int) -> int:
        is_gpu = pipeline.local.has_own_memory
        return memory_limit(options.config, plan, available, quota, is_gpu).usable - draft

    return PipelineBackend(pipeline, plan, weights, limits.capacity, share, own_room)


def require_rank_device(device: str, has_shards: bool = False) -> None:
    if not _can_be_rank(device, has_shards):
        raise ConfigError(
            f"Tensor and pipeline parallelism need cpu, cuda, rocm or torch-cpu, not {device}."
        )


def _is_cpu(device: str) -> bool:
    return device.partition(":")[0] == "cpu"


def _can_be_rank(device: str, has_shards: bool) -> bool:
    return device.partition(":")[0] not in (_WITHOUT_SHARDS if has_shards else _WITHOUT_STAGES)


def _cpu_instead(device: str, refused: str) -> str:
    logger.warning("The device %s cannot run %s, so this model runs on the CPU.", device, refused)
    return "cpu"


def _place_on_ranks(options: LoadOptions, plan: ModelPlan, device: str) -> Placement:
    """The other ranks start only when the back end is first asked about them."""
    config = options.config
    shards, stages = config.tensor_parallel_shards or 1, config.pipeline_parallel_stages or 1
    if shards > 1 and plan.source is not None:
        raise ConfigError("Tensor parallelism does not support encoder-decoder models.")
    if stages > 1:
        if plan.task != "generate" or plan.source is not None:
            raise ConfigError("Pipeline parallelism needs a decoder that generates text.")
        block_edges(plan, stages)  # Refuses too many stages before any host waits.
    if options.device == "auto" and not _can_be_rank(device, shards > 1):
        device = _cpu_instead(device, "tensor or pipeline parallelism")
    require_rank_device(device, shards > 1)

    launcher = options.rank_launcher or local_launcher("tokenmill.loading.rank_main")
    if config.tensor_parallel_address is not None:
        launcher = waiting_launcher(config.tensor_parallel_address)
    settings = _rank_settings(options, device, launcher)
    local = open_backend(device, settings["threads"], config.batch_invariant)
    draft_role = "draft" if config.shard_draft_model else None
    if stages == 1:
        ranks = Ranks(local, shards, lambda: launcher.take(shards - 1), settings)
        return Placement(ShardedBackend(ranks, "target"), ShardedBackend(ranks, draft_role), ranks)
    pipeline = Pipeline(local, stages, shards, launcher, settings)
    first = pipeline.first_stage
    return Placement(local, local if first is None else ShardedBackend(first, draft_role), pipeline)


def _rank_settings(options: LoadOptions, device: str, launcher: Launcher) -> dict[str, Any]:
    """What the other ranks need in order to open the same model."""
    config, size, threads = options.config, rank_count(options.config), options.threads
    kind, _, index = device.partition(":")
    if launcher.is_local and kind in ("cpu", "torch-cpu"):
        threads = threads or max(1, host.thread_budget().count // size)
    elif launcher.is_local and kind in ("cuda", "rocm"):
        open_backend(f"{kind}:{int(index or 0) + size - 1}", threads)  # The last must be there too.
    alone = replace(for_one_process(config), kv_cache_host_size=None)
    return {
        "config": json.loads(alone.asjson(with_secrets=True)),
        "device": device,
        "threads": threads,
        "quantization": options.quantization,
        "lora": {name: os.fspath(path) for name, path in options.lora.items()},
        "adapter": options.adapter and os.fspath(options.adapter),
        "mmproj": options.mmproj and os.fspath(options.mmproj),
        "is_local": launcher.is_local,
        "number": 0,
    }
