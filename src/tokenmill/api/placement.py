"""Where a model runs: on which device, and over how many ranks."""

import json
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.backends import host
from tokenmill.backends.select import chosen_device, open_backend
from tokenmill.contracts.backend import Backend
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.launch import local_launcher, waiting_launcher
from tokenmill.parallel.leader import Ranks, ShardedBackend

if TYPE_CHECKING:
    from tokenmill.api.runnable import LoadOptions


logger = logging.getLogger(__name__)

_WITHOUT_RANKS = ("reference", "mps", "vulkan", "metal")


class Placement(NamedTuple):
    target: Backend
    draft: Backend
    ranks: Ranks | None = None


def place(options: "LoadOptions", plan: ModelPlan) -> Placement:
    config, device = options.config, chosen_device(options.device, options.threads)
    if (config.tensor_parallel_shards or 1) > 1:
        if plan.task != "generate" or plan.source is not None:
            raise ConfigError("Tensor parallelism needs a decoder that generates text.")
        is_unfit = options.device == "auto" and device in _WITHOUT_RANKS
        ranks = _open_ranks(options, _cpu_instead(device, "ranks") if is_unfit else device)
        draft_role = "draft" if config.shard_draft_model else None
        return Placement(ShardedBackend(ranks, "target"), ShardedBackend(ranks, draft_role), ranks)
    backend = open_backend(device, options.threads)
    if (refused := backend.refusal(plan)) is not None:
        if options.device != "auto":
            raise ModelLoadError(f"The device {device} cannot run {refused}. Use another device.")
        backend = open_backend(_cpu_instead(device, refused), options.threads)
    return Placement(backend, backend)


def _cpu_instead(device: str, refused: str) -> str:
    logger.warning("The device %s cannot run %s, so this model runs on the CPU.", device, refused)
    return "cpu"


def _open_ranks(options: "LoadOptions", device: str) -> Ranks:
    """Nothing is started yet."""
    config, size = options.config, options.config.tensor_parallel_shards or 1
    kind, _, index = device.partition(":")
    if kind in _WITHOUT_RANKS:
        raise ConfigError(f"Tensor parallelism needs cpu, cuda, rocm or torch-cpu, not {kind}.")
    if options.lora:
        raise ConfigError("lora does not go with tensor parallelism. Merge the adapter with PEFT.")
    launcher = options.rank_launcher or local_launcher("tokenmill.api.rank_main")
    if config.tensor_parallel_address is not None:
        launcher = waiting_launcher(config.tensor_parallel_address)
    threads = options.threads
    if launcher.is_local and kind in ("cpu", "torch-cpu"):
        threads = threads or max(1, host.thread_budget().count // size)
    elif launcher.is_local:
        open_backend(f"{kind}:{int(index or 0) + size - 1}", threads)  # The last must be there too.
    alone = replace(
        config,
        tensor_parallel_shards=None,
        tensor_parallel_address=None,
        shard_draft_model=False,
        kv_cache_host_size=None,
        kv_cache_dir=None,
        kv_cache_dir_size=None,
        kv_cache_url=None,
    )
    order = {
        "config": json.loads(alone.asjson()),
        "device": device,
        "threads": threads,
        "quantization": options.quantization,
    }
    return Ranks(open_backend(device, threads), size, launcher, order)
