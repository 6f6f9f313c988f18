"""Infers batch size, cache capacity and chunk size from the mode and the available memory."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tokenmill.config.engine import EngineConfig, rank_count, split_settings
from tokenmill.config.option import read_size
from tokenmill.contracts.backend import Capacity, Footprint
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.contracts.pictures import KEPT_PICTURE_BYTES
from tokenmill.engine.speculation.suffix_index import index_bytes
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS, CacheFormat, StateGroup, pages_for
from tokenmill.parallel.split import can_be_split
from tokenmill.scheduler.groups import GroupLimits, most_pages_held
from tokenmill.scheduler.memory_guard import SharedMemory
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.step_budget import EXTRA_OUT_ROWS
from tokenmill.system.progress import readable_size
from tokenmill.text.grammar.compiler import KEPT_GRAMMAR_BYTES

logger = logging.getLogger(__name__)

_SEQUENCES = {"interactive": 1, "local": 4, "server": 128}
# A model gets a context window of this size even if other models must be unloaded for it.
_ORDINARY_WINDOW = 8192
_CHUNK_TOKENS = 512
_INPUT_ROWS = 512
# The 30-second windows of a recording are never reused, so a larger KV cache would not help.
_MOST_AUDIO_WINDOWS = 8
_STATES_A_SEQUENCE = 4
_TOKENS_A_STATE = 256
_DRAFT_STATES = 8
_LOOKUP_TOKENS = {"interactive": 2**18, "local": 2**18, "server": 2**20}
# Each turn of a chat caches up to three sliding windows: at its start, after its prompt and
# after its reply.
_MOST_CACHED_WINDOWS = 32
_MEMORY_SHARE = 0.85
# A growing KV cache leaves this share of the memory free, up to so many bytes.
_RESERVE_SHARE, _MOST_RESERVE = 0.05, 500_000_000
# An inferred cache smaller than this is of no use, so the model counts as not fitting.
_FEWEST_TOKENS = 256
# An estimate for the tokenizer, its copy for hidden control tokens, and the grammars' index.
_TEXT_BYTES_A_TOKEN = 1200
# Templates and the requests in flight.
_FIXED_TEXT_BYTES = 8_000_000


@dataclass(frozen=True)
class MemoryQuota:
    """One model's part of a budget of host memory that several share, in bytes."""

    most: int
    fair_share: int
    """An inferred KV cache grows beyond one context window only within this."""
    window_share: int | None = None
    """An inferred window grows beyond an ordinary one only within this, or else `fair_share`."""
    is_set_aside: bool = True
    """Whether the user has given the budget, so that no other program is expected to use it."""


UNLIMITED_QUOTA = MemoryQuota(2**60, 2**60)
"""For learning what a model needs, whatever this machine has."""


@dataclass(frozen=True)
class MemoryLimit:
    """The bytes that a model's weights, KV cache and buffers may take on its device."""

    available: int
    share: float
    fair_share: int | None = None
    window_share: int | None = None

    @property
    def usable(self) -> int:
        return int(self.available * self.share)

    def usable_for(self, ordinary: int, whole: int) -> int:
        """For a model that takes so many bytes with an ordinary window, and with its whole one."""
        if self.fair_share is None or self.window_share is None:
            return self.usable
        share = max(whole, self.fair_share) if whole <= self.window_share else self.window_share
        return min(self.usable, max(ordinary, share))

    def halved_beyond(self, ordinary: int) -> "MemoryLimit":
        fair_share, window_share = (
            (ordinary + (self.usable if share is None else min(share, self.usable))) // 2
            for share in (self.fair_share, self.window_share)
        )
        return replace(self, fair_share=fair_share, window_share=window_share)

    def describe(self) -> str:
        available = readable_size(self.available)
        return f"{readable_size(self.usable)}: {100 * self.share:g}% of the {available} available"


@dataclass(frozen=True)
class Sizing:
    """The limits that were chosen for a model, and the memory that they need."""

    config: EngineConfig
    """The options, with the inferred values filled in."""
    limits: SchedulerLimits
    context_window: int
    model_window: int
    footprint: Footprint
    window_note: str = ""
    """Why the window is below the model's, and what raises it. Empty if it is not."""

    @property
    def total_bytes(self) -> int:
        return self.footprint.total(self.limits.capacity.pages)

    @property
    def offloaded_bytes(self) -> int:
        """Of the CPU's part of a model that is split. `total_bytes` then is the GPU's."""
        host = self.footprint.host
        return 0 if host is None else host.total(self.limits.capacity.pages)

    @property
    def capacity(self) -> Capacity:
        resident = self.footprint.of_cpu.resident_experts
        return replace(self.limits.capacity, resident_experts=resident)

    @property
    def paging_note(self) -> str:
        own = self.footprint.of_cpu
        if (resident := own.resident_experts) is None:
            return ""
        return (
            "The model does not fit the memory, so its experts are paged: "
            f"{readable_size(resident)} of {readable_size(own.experts)} stay in memory, "
            "and the others are read from the disk when they are used. That is much slower. "
            "A lower --max-single-sequence-length leaves more memory to them."
        )

    def describe(self) -> str:
        config = self.config
        window = f"context {self.context_window}"
        if self.context_window < self.model_window:
            window += f" (of the model's {self.model_window})"
        lines = [
            f"mode {config.mode}: batch size {self.limits.sequences}, {window}, "
            f"KV capacity {config.max_total_sequence_length}, chunk {self.limits.chunk_tokens}",
            self._memory(self.footprint),
        ]
        if (host := self.footprint.host) is not None:
            lines[1:] = [f"GPU: {lines[1]}", f"CPU: {self._memory(host)}"]
        lines += [
            f"{one.name.lower()}: {self._memory(one.footprint)}" for one in self.footprint.stages
        ]
        return "\n".join(filter(None, [*lines, self.window_note]))

    def _memory(self, footprint: Footprint) -> str:
        pages = self.limits.capacity.pages
        return (
            f"memory up to {readable_size(footprint.total(pages))}: "
            f"parameters {readable_size(footprint.weights)}, "
            f"KV cache {readable_size(footprint.of_state(pages))}, "
            f"buffers {readable_size(footprint.buffers)}"
        )


def memory_share(config: EngineConfig) -> float:
    return config.gpu_memory_utilization or _MEMORY_SHARE


def memory_limit(
    config: EngineConfig,
    plan: ModelPlan,
    available: int,
    quota: MemoryQuota | None,
    has_own_memory: bool,
) -> MemoryLimit:
    """`available` is what the device has free. On the host, a quota takes its place."""
    if quota is None:
        return MemoryLimit(available, memory_share(config))
    if has_own_memory:  # The same fraction of the card leaves room for the other models.
        fair_share = available * quota.fair_share // quota.most
        return MemoryLimit(available, memory_share(config), fair_share, fair_share)
    overhead = host_overhead(config, plan)
    share = config.gpu_memory_utilization or 1.0  # The budget has left a margin already.
    fair_share, window_share = quota.fair_share, quota.window_share or quota.fair_share
    return MemoryLimit(
        max(0, quota.most - overhead), share, fair_share - overhead, window_share - overhead
    )


def host_overhead(config: EngineConfig, plan: ModelPlan) -> int:
    """The bytes of host memory that a loaded model holds outside its back end."""
    text = _FIXED_TEXT_BYTES + _TEXT_BYTES_A_TOKEN * plan.vocabulary_size
    if plan.task == "generate":
        text += KEPT_GRAMMAR_BYTES + index_bytes(lookup_capacity(config))
    pictures = 0 if plan.images is None else 2 * KEPT_PICTURE_BYTES
    return text + pictures + (read_size(config.kv_cache_host_size) or 0)


def lookup_capacity(config: EngineConfig) -> int:
    """How many tokens the suffix index holds, or 0 without one."""
    has_lookup = config.speculative_mode in ("auto", "ngram")
    return _LOOKUP_TOKENS[config.mode or "local"] if has_lookup else 0


def draft_states(config: EngineConfig) -> int:
    """The pages of recurrent state that drafts add. Each guessed token of a step takes one."""
    if config.speculative_mode == "disable":
        return 0
    return min(config.spec_draft_length * batch_size_of(config), EXTRA_OUT_ROWS) or _DRAFT_STATES


def modest_limits(config: EngineConfig, plan: ModelPlan) -> SchedulerLimits:
    """Limits to cut a model by: the KV capacity that was asked for, or one ordinary context."""
    window = min(plan.context_window, config.max_single_sequence_length or _ORDINARY_WINDOW)
    return _limits(config, plan, window, config.max_total_sequence_length or window)


def with_chunk_size(
    config: EngineConfig, plan: ModelPlan, chunk_tokens: int | None
) -> EngineConfig:
    """Fills in a device's own default for `prefill_chunk_size`, if it has one."""
    if config.prefill_chunk_size is not None or chunk_tokens is None:
        return config
    window = config.max_single_sequence_length or plan.context_window
    longest = min(window, config.max_total_sequence_length or window)
    return replace(config, prefill_chunk_size=min(chunk_tokens, longest))


def batch_size_of(config: EngineConfig) -> int:
    return config.max_num_sequence or _SEQUENCES[config.mode or "local"]


def size_engine(
    config: EngineConfig,
    plan: ModelPlan,
    available: int,
    measure: Callable[[SchedulerLimits], Footprint],
    smaller_quantizations: Sequence[str] = (),
    quota: MemoryQuota | None = None,
    has_own_memory: bool = False,
    leaves_room: bool = False,
    available_on_host: int = 0,
    smaller_cache: CacheFormat | None = None,
) -> Sizing:
    """Choose the largest KV capacity that the mode wants and that fits on every stage.

    `measure` gives the memory that the model needs under some limits. With `leaves_room`, the
    model takes only half of what it could beyond an ordinary window, since others may be added.
    `available_on_host` is for the CPU's part of a model that is split.
    """
    window = config.max_single_sequence_length or plan.context_window
    if window > plan.context_window:
        problem = (
            f"max_single_sequence_length is {window}, "
            f"but the model's window is {plan.context_window}."
        )
        if not config.clamp_sequence_length:
            raise ConfigError(problem)
        logger.warning("%s The model's is used.", problem)
        window = plan.context_window
        config = replace(config, max_single_sequence_length=window)
    state_kind = _state_kind(config, plan)
    # A source and its reply each have a window.
    parts = 1 if plan.source is None or plan.audio is not None else 2
    sequences = batch_size_of(config)
    memory = memory_limit(config, plan, available, quota, has_own_memory)
    if config.max_single_sequence_length is None and plan.images is None:
        window = _window_for_buffers(config, plan, measure, memory)
    if plan.audio is None:
        fewest, wanted = _token_range(config, window, sequences, parts)
    else:
        fewest, wanted = _audio_token_range(config, plan.audio.rows, plan.context_window)
    window = min(window, wanted // parts)
    limits_for = partial(_limits, config, plan, window)

    def state_bytes(footprint: Footprint, tokens: int) -> int:
        return footprint.of_state(limits_for(tokens).capacity.pages)

    def most_tokens(name: str, footprint: Footprint, usable: int, limit: str) -> int:
        """The KV capacity that fits one memory. `limit` says where the usable bytes come from."""
        spare = usable - footprint.weights - footprint.buffers
        room = min(spare, max(footprint.most_inferred_state, state_bytes(footprint, fewest)))
        tokens = bisect_right(range(wanted + 1), room, key=partial(state_bytes, footprint)) - 1
        if tokens < fewest:
            needs = _needs(footprint, fewest, state_bytes(footprint, fewest))
            remedies = _remedies(footprint, usable, memory.share, smaller_quantizations)
            raise ModelLoadError(f"{name} needs {needs}, but may use only {limit}. Try {remedies}.")
        return tokens

    footprint = measure(limits_for(wanted))
    ordinary_pages, whole_pages = (
        limits_for(max(fewest, parts * length)).capacity.pages
        for length in (min(window, _ORDINARY_WINDOW), window)
    )
    if quota is None:
        memory = replace(memory, available=available + footprint.shared)

    def paged(own: Footprint, usable: int) -> Footprint:
        least_state, ordinary_state = state_bytes(own, fewest), own.of_state(ordinary_pages)
        return _with_paged_experts(own, usable, least_state, ordinary_state)

    footprint = paged(footprint, memory.usable)
    others = [(name, own, room, readable_size(room)) for name, own, room in footprint.stages]
    if footprint.host is not None:
        free = available_on_host + footprint.host.shared
        # Here gpu_memory_utilization is the share of the card alone.
        on_host = memory_limit(
            replace(config, gpu_memory_utilization=None), plan, free, quota, False
        )
        host = paged(footprint.host, on_host.usable)
        room = on_host.usable_for(host.total(ordinary_pages), host.total(whole_pages))
        others.append(("The CPU's part of the model", host, room, on_host.describe()))
        footprint = replace(footprint, host=host)
    ordinary = footprint.total(ordinary_pages)
    if leaves_room:
        memory = memory.halved_beyond(ordinary)
    usable = memory.usable_for(ordinary, footprint.total(whole_pages))
    first = "Stage 0" if footprint.stages else "The model"
    if footprint.host is not None:
        first = "The GPU's part of the model"
    tokens = most_tokens(first, footprint, usable, memory.describe())
    tokens = min([tokens, *(most_tokens(*other) for other in others)])
    memories = [(footprint, min(usable, memory.window_share or usable))]
    memories += [(own, room) for _, own, room, _ in others]
    limits = _with_cached_windows(config, partial(limits_for, tokens), memories)
    if not has_own_memory and not _is_set_aside(config, quota):
        reserve = min(_MOST_RESERVE, int(_RESERVE_SHARE * available))
        shared = SharedMemory(footprint.pages, ordinary_pages, reserve)
        limits = replace(limits, shared_memory=shared)
    window = min(window, tokens // parts)
    filled = replace(
        config,
        gpu_memory_utilization=memory.share,
        max_num_sequence=sequences,
        max_total_sequence_length=tokens,
        max_single_sequence_length=window,
        prefill_chunk_size=limits.chunk_tokens,
        prefix_cache_max_num_recycling_seqs=_kept_sequences(config),
        kv_state_kind=state_kind,
    )
    is_shared = usable < memory.usable
    remedies = [f"--quantization {name}" for name in smaller_quantizations[:1]]
    if smaller_cache:
        remedies.append(f"--kv-cache-dtype {smaller_cache}")
    note = _window_note(config, plan, window, is_shared, has_own_memory, remedies)
    return Sizing(filled, limits, window, plan.context_window, footprint, note)


def _with_paged_experts(
    footprint: Footprint, usable: int, least_state: int, ordinary_state: int
) -> Footprint:
    """Leaves on disk as many bytes of experts as an ordinary context needs to fit.

    A KV cache above its least size gets at most half of the memory that the experts could have.
    """
    if footprint.stages:
        return footprint
    spare = usable - (footprint.weights - footprint.experts) - footprint.buffers
    state = max(least_state, min(ordinary_state, spare // 2))
    on_disk = max(0, footprint.experts - max(footprint.fewest_experts, spare - state))
    return replace(footprint, weights=footprint.weights - on_disk, on_disk=on_disk)


def _is_set_aside(config: EngineConfig, quota: MemoryQuota | None) -> bool:
    """Whether the user has said how much memory the KV cache may count on."""
    if config.max_total_sequence_length or config.gpu_memory_utilization:
        return True
    return quota is not None and quota.is_set_aside


def _with_cached_windows(
    config: EngineConfig,
    limits_for: Callable[[int], SchedulerLimits],
    memories: Sequence[tuple[Footprint, int]],
) -> SchedulerLimits:
    """Memory that the context leaves over keeps the sliding windows of more conversations."""
    for count in range(_MOST_CACHED_WINDOWS if _kept_sequences(config) else 0, 0, -1):
        pages = (limits := limits_for(count)).capacity.pages
        if all(
            own.total(pages) <= room and own.of_state(pages) <= own.most_inferred_state
            for own, room in memories
        ):
            return limits
    return limits_for(0)


def _window_for_buffers(
    config: EngineConfig,
    plan: ModelPlan,
    measure: Callable[[SchedulerLimits], Footprint],
    memory: MemoryLimit,
) -> int:
    """An encoder takes an input whole, so its buffers grow with the window, and may narrow it."""
    window = plan.context_window
    room = memory.usable if memory.window_share is None else min(memory.usable, memory.window_share)
    while window > _ORDINARY_WINDOW and _input_rows(plan, window):
        limits = _limits(config, plan, window, 2 * window)
        if measure(limits).total(limits.capacity.pages) <= room:
            break
        window = max(_ORDINARY_WINDOW, window // 2)
    return window


def _window_note(
    config: EngineConfig,
    plan: ModelPlan,
    window: int,
    is_shared: bool,
    is_gpu: bool,
    remedies: Sequence[str],
) -> str:
    if window >= plan.context_window:
        return ""
    if config.max_single_sequence_length is not None:
        cause = "--max-single-sequence-length sets it"
    elif config.max_total_sequence_length is not None:
        cause = "--max-total-sequence-length sets it"
    elif is_shared:
        cause = (
            "the memory is shared with other models. "
            "Give --max-single-sequence-length, or a larger --memory-budget"
        )
    else:
        cause = f"the memory holds no more. Try {' or '.join(remedies) or 'a smaller model'}"
        if is_gpu and can_be_split(plan) and rank_count(config) == 1 and not split_settings(config):
            cause += ". A larger --max-single-sequence-length moves more of the model to the CPU"
    return _limit_note(window, plan.context_window, cause)


def long_rope_note(settings: Mapping[str, Any], window: int) -> str:
    """LongRoPE's long factors change the replies to short texts too, so the user chooses them."""
    settings = settings.get("text_config") or settings
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    longest = settings.get("max_position_embeddings")
    is_long_rope = isinstance(rope, Mapping) and "long_factor" in rope
    if not is_long_rope or not isinstance(longest, int) or longest <= window:
        return ""
    cause = (
        f"give --max-single-sequence-length {longest}. That switches to its long RoPE factors, "
        "which also change the replies to short prompts"
    )
    return _limit_note(window, longest, cause)


def _limit_note(window: int, own: int, cause: str) -> str:
    return (
        f"The limit of {window} tokens is tokenmill's, and the model itself takes {own}: {cause}."
    )


def _limits(
    config: EngineConfig, plan: ModelPlan, window: int, tokens: int, cached_windows: int = 0
) -> SchedulerLimits:
    sequences, kept = batch_size_of(config), _kept_sequences(config)
    chunk = config.prefill_chunk_size or min(_CHUNK_TOKENS, window)
    span = 0 if plan.images is None else plan.images.span_tokens
    groups = (
        GroupLimits(state, _pages(config, state, tokens, max(chunk, span), cached_windows))
        for state in plan.state
    )
    return SchedulerLimits(
        sequences=sequences,
        chunk_tokens=chunk,
        groups=tuple(groups),
        kept_sequences=None if kept == -1 else kept,
        mixes_phases=config.prefill_mode == "hybrid",
        input_rows=_input_rows(plan, window),
        span_tokens=span,
    )


def _state_kind(config: EngineConfig, plan: ModelPlan) -> Literal["kv_cache", "rnn_state"]:
    is_recurrent = {group.kind for group in plan.state} == {"recurrent"}
    if config.kv_state_kind not in (None, "rnn_state" if is_recurrent else "kv_cache"):
        raise ConfigError(
            f"kv_state_kind is {config.kv_state_kind!r}, which this model does not have."
        )
    return "rnn_state" if is_recurrent else "kv_cache"


def _pages(
    config: EngineConfig, state: StateGroup, tokens: int, chunk: int, cached_windows: int
) -> int:
    """Beyond what the running sequences hold, a group keeps some room for the prefix cache."""
    sequences = batch_size_of(config)
    if state.kind == "recurrent":
        for_drafts = draft_states(config)
        return for_drafts + min(_STATES_A_SEQUENCE * sequences, max(2, tokens // _TOKENS_A_STATE))
    running, cached = most_pages_held(state, chunk), most_pages_held(state, PAGE_TOKENS)
    if running is None or cached is None:
        return pages_for(tokens)
    return min(pages_for(tokens), 2 * sequences * running + cached_windows * cached)


def _input_rows(plan: ModelPlan, window: int) -> int:
    if plan.audio is not None:
        return plan.audio.rows
    if plan.images is not None:
        return plan.images.rows
    return 0 if plan.task == "generate" and plan.source is None else max(window, _INPUT_ROWS)


def _token_range(config: EngineConfig, window: int, sequences: int, parts: int) -> tuple[int, int]:
    """The smallest KV capacity that honours the settings, and the one that the mode would like."""
    if explicit := config.max_total_sequence_length:
        if parts * (asked := config.max_single_sequence_length or 2) > explicit:
            twice = "" if parts == 1 else " twice, for a source and its reply"
            raise ConfigError(
                f"max_single_sequence_length is {asked}, which does "
                f"not fit max_total_sequence_length ({explicit}){twice}."
            )
        return explicit, explicit
    fewest = parts * (config.max_single_sequence_length or min(window, _FEWEST_TOKENS))
    if config.mode == "server":
        return fewest, sequences * parts * window
    return fewest, parts * window


def _audio_token_range(config: EngineConfig, rows: int, window: int) -> tuple[int, int]:
    """As `_token_range`. A sequence holds a window of sound, and up to the model's whole reply."""
    fewest = pages_for(rows + window) * PAGE_TOKENS
    for name, least in (
        ("max_single_sequence_length", window),
        ("max_total_sequence_length", fewest),
    ):
        if (given := getattr(config, name) or least) < least:
            raise ConfigError(f"{name} is {given}, but this speech model needs {least}.")
    if explicit := config.max_total_sequence_length:
        return explicit, explicit
    return fewest, fewest * min(batch_size_of(config), _MOST_AUDIO_WINDOWS)


def _kept_sequences(config: EngineConfig) -> int:
    if config.prefix_cache_mode == "disable":
        return 0
    kept = config.prefix_cache_max_num_recycling_seqs
    return -1 if kept is None else kept


def _needs(footprint: Footprint, tokens: int, cache: int) -> str:
    paged = " with most experts left on disk" if footprint.on_disk else ""
    return (
        f"{readable_size(footprint.weights + cache + footprint.buffers)} "
        f"(parameters {readable_size(footprint.weights)}{paged}, "
        f"KV cache {readable_size(cache)} for {tokens} tokens, "
        f"buffers {readable_size(footprint.buffers)})"
    )


def _remedies(footprint: Footprint, usable: int, share: float, quantizations: Sequence[str]) -> str:
    remedies = []
    if footprint.weights + footprint.buffers < usable:
        remedies.append("a lower max_total_sequence_length or max_single_sequence_length")
    if quantizations:
        remedies.append(f"quantization {' or '.join(quantizations)}")
    if footprint.buffers > footprint.weights / 10:
        remedies.append("a lower prefill_chunk_size or max_num_sequence")
    if share < 1:
        remedies.append("a higher gpu_memory_utilization")
    return "; ".join([*remedies, "or a smaller model"]) if remedies else "a smaller model"
