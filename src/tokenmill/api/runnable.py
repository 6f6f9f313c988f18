"""A model with all that is needed to run it, on our kernels or through transformers."""

import importlib.util
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.api.cache_tiers import open_stores, open_transfers
from tokenmill.api.config import EngineConfig, tier_settings
from tokenmill.api.drafting import DraftRequest, Target, refuse_head, without_drafts
from tokenmill.api.opening import find_recipe, open_checkpoint
from tokenmill.api.options import ServedDefaults
from tokenmill.api.placement import place, with_stages
from tokenmill.backends import host
from tokenmill.backends.select import open_backend
from tokenmill.contracts.backend import Executor, Footprint, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.tiers.transfers import Transfers
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.adapter_settings import with_adapter_settings
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.peft import attach_adapters
from tokenmill.loaders.recognize import read_checkpoint
from tokenmill.loaders.sources.locate import locate
from tokenmill.models.config import Wishes
from tokenmill.models.registry import is_native
from tokenmill.scheduler.scheduler import SchedulerLimits

if TYPE_CHECKING:
    from tokenmill.media.tiling import Cut
    from tokenmill.parallel.launch import Launcher
    from tokenmill.parallel.leader import Ranks
    from tokenmill.parallel.pipeline import Pipeline

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadOptions:
    config: EngineConfig
    device: str
    quantization: str | None
    threads: int | None
    enable_tracing: bool
    lora: Mapping[str, str | os.PathLike[str]]
    allow_media_hosts: Sequence[str]
    defaults: ServedDefaults = field(default_factory=ServedDefaults)
    rank_launcher: "Launcher | None" = None
    kv_transfer: bool = False
    """Whether the engine may be a prefill worker or a decoder; see `api.kv_transfer`."""


class Running(NamedTuple):
    executor: Executor
    speculator: Speculator | None = None
    transfers: Transfers | None = None
    ranks: "Ranks | Pipeline | None" = None


@dataclass(frozen=True)
class Runnable:
    checkpoint: Checkpoint
    plan: ModelPlan
    device: str
    available_memory: int
    footprint: Callable[[SchedulerLimits], Footprint]
    load: Callable[[SchedulerLimits], Running]
    formats: str
    speculation: str
    cut: "Cut | None"
    can_share_prefixes: bool = True
    adapter_digests: tuple[str, ...] = ()
    adapter_checkpoints: Sequence[Checkpoint] = ()
    """The checkpoint as each adapter's own template and settings change it."""
    has_own_memory: bool = False
    models: Mapping[str, tuple[ModelPlan, WeightSource]] = field(default_factory=dict)
    """The target and any draft, for a rank to take its shards of."""


def open_runnable(
    options: LoadOptions, path: Path | None = None, budget: Callable[[ModelPlan], int] | None = None
) -> Runnable:
    """`path` is where the model lies, if it has been fetched.

    `budget` gives the bytes that it may take of this host's memory, which decide a pipeline's cuts.
    """
    # These are checked ahead of a long download.
    open_backend(options.device, options.threads)
    if options.quantization is not None:
        find_recipe(options.quantization)
    stores = open_stores(options.config)
    path = path or locate(str(options.config.model))
    try:
        checkpoint = read_checkpoint(path)
    except ModelLoadError:
        refuse_head(path)
        raise
    if checkpoint.container == "safetensors" and not is_native(checkpoint.config):
        return _through_transformers(path, checkpoint, options)

    config = options.config
    draft_request = DraftRequest(config)
    wishes = Wishes(
        config.max_single_sequence_length,
        _positive(config.sliding_window_size),
        _positive(config.attention_sink_size) or 0,
        taps=draft_request.taps,
    )
    model = open_checkpoint(path, checkpoint, options.quantization, wishes)
    plan = model.plan.with_cache_format(config.kv_cache_dtype)
    _check_state_options(plan, config)
    weights: WeightSource = model.weights
    adapters = [locate(os.fspath(name)) for name in options.lora.values()]
    adapter_digests: tuple[str, ...] = ()
    if adapters:
        if plan.task != "generate" or plan.source is not None:
            raise ConfigError(
                "lora needs a decoder that generates text. Merge the adapter with PEFT."
            )
        plan, adapted = attach_adapters(plan, weights, adapters)
        weights, adapter_digests = adapted, adapted.adapter_digests
    placement = place(options, plan)
    drafting = draft_request.open(
        Target(placement.draft, plan, weights, checkpoint.vocabulary, options.quantization)
    )
    backend = with_stages(placement, options, plan, weights, drafting.add_footprint, budget)
    ranks = placement.ranks

    def footprint(limits: SchedulerLimits) -> Footprint:
        return drafting.add_footprint(backend.footprint(plan, weights, limits.capacity), limits)

    def load(limits: SchedulerLimits) -> Running:
        try:
            return start(limits)
        except BaseException:
            if ranks is not None:
                ranks.close()
            raise

    def start(limits: SchedulerLimits) -> Running:
        executor = backend.load(plan, weights, limits.capacity)
        speculator = transfers = None
        if drafting.start is not None:
            drafter = drafting.start(executor, limits)
            speculator = Speculator(drafter, config.spec_draft_length, config.spec_tree_width)
        if stores or (options.kv_transfer and plan.state):
            identity = {
                "weights": str(weights.digest()),
                "model settings, adapters or KV cache format": repr((plan.programs, plan.state)),
                "image settings": repr(checkpoint.image_settings),
                "arithmetic (device, instruction set or ranks)": backend.arithmetic,
            }
            transfers = open_transfers(executor, plan.state, stores, identity)
        return Running(executor, speculator, transfers, ranks)

    return Runnable(
        checkpoint=checkpoint,
        plan=plan,
        device=backend.description,
        available_memory=backend.available_memory(),
        footprint=footprint,
        load=load,
        formats=model.formats,
        speculation=drafting.description,
        cut=_image_cut(plan, checkpoint, path),
        adapter_digests=adapter_digests,
        adapter_checkpoints=[with_adapter_settings(checkpoint, folder) for folder in adapters],
        has_own_memory=backend.has_own_memory,
        models={"target": (plan, weights), **({"draft": drafting.model} if drafting.model else {})},
    )


def _image_cut(plan: ModelPlan, checkpoint: Checkpoint, path: Path) -> "Cut | None":
    if plan.images is None:
        return None
    from tokenmill.media.tiling import Tiler  # Pillow is slow to import.

    return Tiler(plan.images, checkpoint.image_settings, str(path / "preprocessor_config.json")).cut


def _positive(size: int | None) -> int | None:
    """MLC LLM writes -1 for what is not set."""
    return size if size is not None and size > 0 else None


def _check_state_options(plan: ModelPlan, config: EngineConfig) -> None:
    kinds = {group.kind for group in plan.state}
    if _positive(config.sliding_window_size) and "window" not in kinds:
        raise ConfigError("sliding_window_size needs a decoder with attention.")
    if _positive(config.attention_sink_size) and "window" not in kinds:
        raise ConfigError(
            "attention_sink_size needs a sliding window. Set sliding_window_size too."
        )
    if not kinds and (named := tier_settings(config)):
        raise ConfigError(f"{named[0]} has no effect: this model has no KV cache. Leave it out.")
    if config.kv_cache_dtype != "f16" and kinds <= {"recurrent"}:
        raise ConfigError("kv_cache_dtype has no effect: this model has no KV cache. Leave it out.")


def _through_transformers(path: Path, checkpoint: Checkpoint, options: LoadOptions) -> Runnable:
    names = checkpoint.config.get("architectures")
    name = names[0] if isinstance(names, list) and names else "The architecture"
    architecture = f"{name} (model_type {checkpoint.config.get('model_type')!r})"
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ModelLoadError(
            f"{checkpoint.config_origin}: {architecture} has no native kernels. "
            "To run it slowly through transformers, `pip install 'tokenmill[transformers]'`."
        )
    config = options.config
    native_only = {
        "quantization": options.quantization,
        "lora": options.lora,
        "device": options.device not in ("auto", "cpu", "cpu:0", "torch-cpu"),
        "tensor_parallel_shards": (config.tensor_parallel_shards or 1) > 1,
        "pipeline_parallel_stages": (config.pipeline_parallel_stages or 1) > 1,
        "kv_cache_dtype": config.kv_cache_dtype != "f16",
        "sliding_window_size": _positive(config.sliding_window_size),
        "attention_sink_size": _positive(config.attention_sink_size),
        **dict.fromkeys(tier_settings(config), True),
    }
    if refused := [name for name, is_set in native_only.items() if is_set]:
        raise ConfigError(
            f"{architecture} runs through transformers, where {refused[0]} cannot be set."
        )

    from tokenmill.backends.fallback.backend import FallbackBackend

    backend = FallbackBackend(
        path, architecture, options.threads, config.max_single_sequence_length
    )
    logger.warning(
        "%s has no native kernels, and runs through transformers. This is the slow path.",
        architecture,
    )
    vocabulary = replace(
        checkpoint.vocabulary, end_tokens=checkpoint.vocabulary.end_tokens | backend.end_tokens
    )
    cut = None
    if backend.plan.task == "caption":
        from tokenmill.media.tiling import as_one_row

        cut = as_one_row(backend.pixel_values)
    return Runnable(
        checkpoint=replace(checkpoint, vocabulary=vocabulary),
        plan=backend.plan,
        device=backend.description,
        available_memory=host.available_memory(),
        footprint=lambda limits: backend.footprint(limits.capacity),
        load=lambda limits: Running(backend.load(limits.capacity)),
        formats="f32",
        speculation=without_drafts(config, "the model runs through transformers").description,
        cut=cut,
        can_share_prefixes=False,
    )
