"""The one way from a model's name to a running engine.

1. `resolve` fetches the model and reads its checkpoint.
2. `describe` plans it, and chooses its device, ranks and draft model.
3. `size` fits the batch and the KV cache to the memory.
4. `open_engine` loads the weights and starts the engine's loop.

The first three load no weights, and `prepare_model` runs them. A server can so learn how much
memory a model needs, and make room, before it opens the model.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tokenmill.backends.select import open_backend
from tokenmill.config.engine import (
    EngineConfig,
    options_without_effect,
    split_settings,
    tier_settings,
)
from tokenmill.config.stall_timeout import stall_seconds
from tokenmill.contracts.backend import (
    Backend,
    Capacity,
    Executor,
    Footprint,
    NativeExecutor,
    WeightSource,
    chunk_tokens_of,
)
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.contracts.limits import DEFAULT_IMAGE_TOKENS
from tokenmill.engine.core import CoreSettings, EngineCore
from tokenmill.engine.loop import EngineLoop
from tokenmill.engine.tiers.store import Store
from tokenmill.engine.tiers.transfers import Transfers
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import CacheFormat
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.digest import pause_digests
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loading.architectures import (
    describe_architecture,
    needs_transformers,
    require_runnable,
)
from tokenmill.loading.cache_format import chosen_cache_format, smaller_cache_format
from tokenmill.loading.cache_tiers import open_stores, open_transfers
from tokenmill.loading.checkpoints import (
    locate_model,
    open_checkpoint,
    read_checkpoint,
    with_adapter,
    with_projector,
)
from tokenmill.loading.drafting import Drafting, DraftRequest, Target, refuse_head, without_drafts
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.own_template import read_template, with_template
from tokenmill.loading.placement import place, with_stages
from tokenmill.loading.sizing import (
    MemoryQuota,
    Sizing,
    host_overhead,
    long_rope_note,
    memory_limit,
    size_engine,
    with_chunk_size,
)
from tokenmill.loading.splitting import CardFit, Fitted
from tokenmill.models.config import Overrides
from tokenmill.parallel.leader import Ranks
from tokenmill.parallel.pipeline import Pipeline
from tokenmill.parallel.split import can_be_split
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.system import host
from tokenmill.system.out_of_memory import is_out_of_memory, out_of_memory_message
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.contracts.pictures import Cut

logger = logging.getLogger(__name__)

# Speculation that is on by default may narrow the context window to this, but no further.
_AMPLE_WINDOW = 32768
_FEW_IMAGE_TOKENS = 1024
_LEAST_WINDOW_FOR_PICTURES = 2 * _FEW_IMAGE_TOKENS


@dataclass(frozen=True)
class ResolvedModel:
    """A model's files on this machine, and the cache tiers that its options name."""

    path: Path
    checkpoint: Checkpoint
    stores: Sequence[Store]


@dataclass(frozen=True)
class DescribedModel:
    """A planned and placed model, for our kernels or for transformers."""

    checkpoint: Checkpoint
    plan: ModelPlan
    formats: str
    device: str
    available_memory: int
    footprint: Callable[[Capacity], Footprint]
    load: Callable[[Capacity], Executor]
    drafting: Drafting
    cut: "Cut | None"
    """Cuts an image into the encoder's inputs, if the model takes images."""
    has_own_memory: bool = False
    """Whether the device's memory is apart from the host's, as a GPU's is."""
    chunk_tokens: int | None = None
    """The default of `prefill_chunk_size`, if the device has one of its own."""
    outgrows_card: bool = False
    """Whether some or all of it is on the CPU only because the GPU has too little free memory."""
    smaller_quantizations: Sequence[str] = ()
    """The values of `quantization` to suggest when memory is short."""
    smaller_cache: CacheFormat | None = None
    """The value of `kv_cache_dtype` to suggest."""
    can_share_prefixes: bool = True
    open_transfers: Callable[[NativeExecutor], Transfers] | None = None
    """Connects the KV cache to its tiers and to other workers, if it has any."""
    ranks: Ranks | Pipeline | None = None
    adapter_digests: tuple[str, ...] = ()
    adapter_checkpoints: Sequence[Checkpoint] = ()
    """The checkpoint as each adapter's own tokenizer, template and settings change it."""
    vocabulary_sizes: Sequence[int] = ()
    """The base's and then each adapter's, if there are adapters. The plan has the largest."""
    models: Mapping[str, tuple[ModelPlan, WeightSource]] = field(default_factory=dict)
    """The "target" and any "draft", for a rank to take its shards of."""


@dataclass(frozen=True)
class PreparedModel:
    """A model that is described and sized, and whose weights are not loaded yet."""

    options: LoadOptions
    model: DescribedModel
    sizing: Sizing

    @property
    def name(self) -> str:
        return without_secrets(str(self.options.config.model))

    @property
    def total_bytes(self) -> int:
        """The most of the host's memory that the loaded model will hold."""
        sizing = self.sizing
        on_host = sizing.offloaded_bytes if self.model.has_own_memory else sizing.total_bytes
        config = _config_in_effect(self.options.config, self.model.drafting)
        return on_host + host_overhead(config, self.model.plan)


def _config_in_effect(config: EngineConfig, drafting: Drafting) -> EngineConfig:
    """A model that does not draft keeps neither a suffix index nor recurrent state for drafts."""
    return config if drafting.start else replace(config, speculative_mode="disable")


@contextlib.contextmanager
def refusing_if_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ModelLoadError(out_of_memory_message()) from error


@refusing_if_out_of_memory()
def prepare_model(
    options: LoadOptions, quota: MemoryQuota | None = None, path: Path | None = None
) -> PreparedModel:
    """Resolve, describe and size. `path` is where the model lies, if the caller has fetched it."""
    resolved = resolve(options, path)
    model, config = describe(options, resolved, quota, fits_card=True), options.config
    if model.plan.images is None or config.max_image_tokens is not None or model.ranks:
        return _with_drafts_that_fit(options, model, quota)
    return _with_pictures_that_fit(options, resolved.path, model, quota)


def _with_pictures_that_fit(
    options: LoadOptions, path: Path, model: DescribedModel, quota: MemoryQuota | None
) -> PreparedModel:
    """Pictures get fewer tokens where their buffers would stop the load or narrow the window.

    The vision tower is dropped only if it would stop the load, or leave a very short window.
    """

    def with_limit(tokens: int) -> PreparedModel:
        config = replace(options.config, max_image_tokens=tokens)
        return prepare_model(replace(options, config=config), quota, path)

    usual = smaller = None
    with contextlib.suppress(ModelLoadError):
        usual = _with_drafts_that_fit(options, model, quota)
    if usual is not None and not _is_narrow(options, usual.sizing):
        return usual
    with contextlib.suppress(ModelLoadError):
        smaller = with_limit(_FEW_IMAGE_TOKENS)
    fitting = [own for own in (usual, smaller) if own is not None]
    if all(_is_narrow(options, own.sizing, _LEAST_WINDOW_FOR_PICTURES) for own in fitting):
        fitting.append(with_limit(0))
    chosen = max(fitting, key=lambda own: (not own.model.outgrows_card, own.sizing.context_window))
    if chosen is not usual:
        logger.warning(
            "%s: memory is short, so max_image_tokens is %d. Set that option to choose otherwise.",
            chosen.name,
            chosen.options.config.max_image_tokens,
        )
    return chosen


def _is_narrow(options: LoadOptions, sizing: Sizing, enough: int = _AMPLE_WINDOW) -> bool:
    """Whether the window is below `enough` because of memory, and not because of an option."""
    config = options.config
    limits = (config.max_single_sequence_length, config.max_total_sequence_length)
    return sizing.context_window < min(sizing.model_window, enough, *filter(None, limits))


def _with_drafts_that_fit(
    options: LoadOptions, model: DescribedModel, quota: MemoryQuota | None
) -> PreparedModel:
    """Drops default speculation if it would stop the load, narrow the window or page experts."""
    if model.drafting.fallback is None:
        return PreparedModel(options, model, size(options, model, quota))
    leaner = replace(model, drafting=model.drafting.fallback)
    try:
        sizing = size(options, model, quota)
    except ModelLoadError:
        return _with_drafts_that_fit(options, leaner, quota)
    window, on_disk = sizing.context_window, sizing.footprint.of_cpu.on_disk
    is_narrow = _is_narrow(options, sizing)
    if is_narrow or on_disk:
        other = _with_drafts_that_fit(options, leaner, quota)
        is_wider = is_narrow and other.sizing.context_window > window
        if is_wider or other.sizing.footprint.of_cpu.on_disk < on_disk:
            return other
    return PreparedModel(options, model, sizing)


def resolve(options: LoadOptions, path: Path | None = None) -> ResolvedModel:
    for warning in options_without_effect(options.config):
        logger.warning(warning)
    # Report a missing device or cache tier before a long download starts.
    open_backend(options.device, options.device_threads)
    stores = open_stores(options.config)
    template = None if options.chat_template is None else read_template(options.chat_template)
    path = path or locate_model(str(options.config.model))
    try:
        checkpoint = read_checkpoint(path)
    except ModelLoadError:
        refuse_head(path)
        raise
    checkpoint = with_projector(path, checkpoint, options.mmproj)
    if options.adapter is not None:
        checkpoint = with_adapter(path, checkpoint, os.fspath(options.adapter))
    if template is not None:
        checkpoint = with_template(checkpoint, template)
    return ResolvedModel(path, checkpoint, stores)


def describe(
    options: LoadOptions,
    resolved: ResolvedModel,
    quota: MemoryQuota | None = None,
    fits_card: bool = False,
) -> DescribedModel:
    """The `quota` decides where a pipeline is cut.

    With `fits_card`, what a GPU cannot hold goes to the CPU, unless the options divide the model.
    """
    config, path, checkpoint = options.config, resolved.path, resolved.checkpoint
    if needs_transformers(checkpoint):
        return _describe_for_transformers(path, checkpoint, options)

    draft_request = DraftRequest(config, checkpoint)
    overrides = replace(
        text_overrides(config),
        taps=draft_request.taps,
        image_refusal=_image_refusal(options),
        max_image_tokens=config.max_image_tokens or DEFAULT_IMAGE_TOKENS,
    )
    model = open_checkpoint(path, checkpoint, options.quantization, overrides)
    checkpoint, plan, adapted = model.checkpoint, model.plan, None
    weights: WeightSource = model.weights
    if options.lora:
        from tokenmill.loading.adapters import attach

        folders = [locate_model(os.fspath(name)) for name in options.lora.values()]
        adapted = attach(
            model, folders, lambda own: open_checkpoint(path, own, options.quantization, overrides)
        )
        plan, weights = adapted.plan, adapted.weights
    if config.kv_cache_dtype != "auto":  # The format may rule out a device.
        plan = plan.with_cache_format(config.kv_cache_dtype)
    check_state_options(plan, config)
    placement = place(options, plan)
    plan = plan.with_cache_format(
        chosen_cache_format(config.kv_cache_dtype, model, placement.target)
    )
    drafting = draft_request.open(
        Target(placement.draft, model, plan, weights, options.quantization)
    )
    backend = with_stages(placement, options, plan, weights, drafting.add_footprint, quota)
    available, chunk_tokens = backend.available_memory(), chunk_tokens_of(backend)
    is_free = fits_card and placement.ranks is None and not split_settings(config)
    if is_free and backend.has_own_memory and can_be_split(plan):
        usable = memory_limit(config, plan, available, quota, has_own_memory=True).usable
        backend, chunk_tokens, fits = _fit_card(config, backend, plan, weights, drafting, usable)
        if not fits and options.device == "auto":
            logger.warning("The GPU has too little free memory, so this model runs on the CPU.")
            return replace(describe(replace(options, device="cpu"), resolved), outgrows_card=True)

    def transfers_for(executor: NativeExecutor) -> Transfers:
        identity = {
            "weights": str(weights.digest()),
            "model settings, adapters or KV cache format": repr((plan.programs, plan.state)),
            "image settings": repr(checkpoint.image_settings),
            "arithmetic (device, instruction set or ranks)": backend.arithmetic,
        }
        return open_transfers(executor, plan.state, resolved.stores, identity)

    moves_pages = resolved.stores or (options.kv_transfer and plan.state)
    return DescribedModel(
        checkpoint=checkpoint,
        plan=plan,
        formats=model.formats,
        device=backend.description,
        available_memory=available,
        footprint=partial(backend.footprint, plan, weights),
        load=partial(backend.load, plan, weights),
        drafting=drafting,
        cut=plan.images.cut if plan.images else None,
        has_own_memory=backend.has_own_memory,
        chunk_tokens=chunk_tokens,
        outgrows_card=is_free and backend is not placement.target,
        smaller_quantizations=model.weights.smaller_quantizations(),
        smaller_cache=smaller_cache_format(plan, placement.target),
        open_transfers=transfers_for if moves_pages else None,
        ranks=placement.ranks,
        adapter_digests=adapted.weights.adapter_digests if adapted else (),
        adapter_checkpoints=adapted.checkpoints if adapted else (),
        vocabulary_sizes=adapted.vocabulary_sizes if adapted else (),
        models={"target": (plan, weights), **({"draft": drafting.model} if drafting.model else {})},
    )


def _fit_card(
    config: EngineConfig,
    gpu: Backend,
    plan: ModelPlan,
    weights: WeightSource,
    drafting: Drafting,
    usable: int,
) -> Fitted:
    """Leaves out default speculation, which must never push layers from the GPU to the CPU."""
    while drafting.fallback is not None:
        drafting = drafting.fallback
    config = _config_in_effect(config, drafting)
    return CardFit(config, gpu, plan, weights, drafting.add_footprint, usable).choose()


def size(options: LoadOptions, model: DescribedModel, quota: MemoryQuota | None) -> Sizing:
    def measure(limits: SchedulerLimits) -> Footprint:
        return model.drafting.add_footprint(model.footprint(limits.capacity), limits)

    config = _config_in_effect(options.config, model.drafting)
    sizing = size_engine(
        with_chunk_size(config, model.plan, model.chunk_tokens),
        model.plan,
        model.available_memory,
        measure,
        model.smaller_quantizations,
        quota,
        model.has_own_memory,
        # Without a budget, the host's memory is taken only as it is used.
        leaves_room=options.expects_more_models and (quota is not None or model.has_own_memory),
        available_on_host=host.available_memory() if model.has_own_memory else 0,
        smaller_cache=model.smaller_cache,
    )
    note = sizing.window_note or long_rope_note(model.checkpoint.config, sizing.context_window)
    config = replace(sizing.config, speculative_mode=options.config.speculative_mode)
    return replace(sizing, config=config, window_note=note)


def open_engine(
    prepared: PreparedModel, tokenizer: Tokenizer, adapter_tokenizers: Sequence[Tokenizer] = ()
) -> EngineLoop:
    """Closing the loop frees the model and ends its ranks."""
    options, model, sizing = prepared.options, prepared.model, prepared.sizing
    config, ranks = options.config, model.ranks
    stall_timeout = stall_seconds()
    _announce(prepared)
    pause_digests()
    close_ranks: Callable[[], None] = (lambda: None) if ranks is None else ranks.close
    try:
        executor = model.load(sizing.capacity)
        native = cast(NativeExecutor, executor)  # transformers has no drafter and no transfers.
        start = model.drafting.start
        speculator = None if start is None else start(native, sizing.limits)
        transfers = None if model.open_transfers is None else model.open_transfers(native)
    except BaseException:
        close_ranks()
        raise
    settings = CoreSettings(
        limits=sizing.limits,
        context_window=sizing.context_window,
        shares_prefixes=config.prefix_cache_mode != "disable" and model.can_share_prefixes,
        tracing=options.enable_tracing,
        adapter_digests=model.adapter_digests,
        adapter_tokenizers=tuple(adapter_tokenizers),
    )
    core = EngineCore(executor, tokenizer, settings, speculator, transfers, close_ranks)
    loop = EngineLoop(core, stall_timeout)
    if ranks is not None:
        ranks.watch(loop.fail)
    return loop


def _announce(prepared: PreparedModel) -> None:
    model = prepared.model
    heading = f"{prepared.name} ({model.formats}) on {model.device}"
    if model.plan.task == "generate":
        heading += f", speculation {model.drafting.description}"
    message = f"{heading}\n{prepared.sizing.describe()}"
    if prepared.options.config.verbose:
        print("tokenmill: " + message.replace("\n", "\n  "), file=sys.stderr, flush=True)
    else:
        for line in message.splitlines():
            logger.info(line)
    if model.outgrows_card and model.has_own_memory and not prepared.options.config.verbose:
        logger.warning("%s does not fit the GPU, so it runs on %s.", prepared.name, model.device)
    if prepared.sizing.paging_note:
        logger.warning("%s: %s", prepared.name, prepared.sizing.paging_note)


def text_overrides(config: EngineConfig) -> Overrides:
    return Overrides(
        config.max_single_sequence_length,
        _positive(config.sliding_window_size),
        _positive(config.attention_sink_size) or 0,
    )


def _image_refusal(options: LoadOptions) -> str | None:
    """Why the options leave out any vision tower."""
    if options.config.max_image_tokens == 0:
        return "max_image_tokens is 0"
    return None


def _positive(size: int | None) -> int | None:
    """MLC LLM writes -1 for what is not set."""
    return size if size is not None and size > 0 else None


def check_state_options(plan: ModelPlan, config: EngineConfig) -> None:
    kinds = {group.kind for group in plan.state}
    if _positive(config.sliding_window_size) and "window" not in kinds:
        raise ConfigError("sliding_window_size needs a decoder with attention.")
    if _positive(config.attention_sink_size) and "window" not in kinds:
        raise ConfigError(
            "attention_sink_size needs a sliding window. Set sliding_window_size too."
        )
    if not kinds and (named := tier_settings(config)):
        raise ConfigError(f"{named[0]} has no effect: this model has no KV cache. Leave it out.")
    if config.kv_cache_dtype not in ("auto", "f16") and kinds <= {"recurrent"}:
        raise ConfigError("kv_cache_dtype has no effect: this model has no KV cache. Leave it out.")


def _describe_for_transformers(
    path: Path, checkpoint: Checkpoint, options: LoadOptions
) -> DescribedModel:
    """The slow path, for an architecture that has no family here."""
    require_runnable(checkpoint.config, checkpoint.config_origin)
    architecture = describe_architecture(checkpoint.config)
    config = options.config
    native_only = {
        "quantization": options.quantization,
        "lora": options.lora,
        "device": options.device not in ("auto", "cpu", "cpu:0", "torch-cpu"),
        "tensor_parallel_shards": (config.tensor_parallel_shards or 1) > 1,
        "pipeline_parallel_stages": (config.pipeline_parallel_stages or 1) > 1,
        "kv_cache_dtype": config.kv_cache_dtype not in ("auto", "f16"),
        "sliding_window_size": _positive(config.sliding_window_size),
        "attention_sink_size": _positive(config.attention_sink_size),
        **dict.fromkeys(tier_settings(config), True),
        **{name: getattr(config, name) for name in split_settings(config)},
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
        from tokenmill.media.own_processor import as_one_row

        cut = as_one_row(backend.pixel_values)
    return DescribedModel(
        checkpoint=replace(checkpoint, vocabulary=vocabulary),
        plan=backend.plan,
        device=backend.description,
        available_memory=host.available_memory(),
        footprint=backend.footprint,
        load=backend.load,
        formats="f32",
        drafting=without_drafts(config, "the model runs through transformers"),
        cut=cut,
        can_share_prefixes=False,
    )
