"""Infers batch size, cache capacity and chunk size from the mode and the available memory."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tokenmill.api.config import EngineConfig
from tokenmill.contracts.backend import Footprint
from tokenmill.contracts.batch import pages_for
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.contracts.progress import readable_size
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import StateGroup
from tokenmill.scheduler.groups import GroupLimits, most_pages_held
from tokenmill.scheduler.scheduler import SchedulerLimits

_SEQUENCES = {"interactive": 1, "local": 4, "server": 128}
_LOCAL_TOKENS = 8192
_CHUNK_TOKENS = 512
_INPUT_ROWS = 512
_STATES_A_SEQUENCE = 4
_TOKENS_A_STATE = 256
_MEMORY_SHARE = 0.85
# An inferred cache smaller than this is of no use, so the model counts as not fitting.
_FEWEST_TOKENS = 256


@dataclass(frozen=True)
class Sizing:
    config: EngineConfig
    """With the inferred values filled in."""
    limits: SchedulerLimits
    context_window: int
    model_window: int
    footprint: Footprint

    @property
    def total_bytes(self) -> int:
        return self.footprint.total(self.limits.capacity.pages)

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
        lines += [
            f"{one.name.lower()}: {self._memory(one.footprint)}" for one in self.footprint.stages
        ]
        return "\n".join(lines)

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


def modest_limits(config: EngineConfig, plan: ModelPlan) -> SchedulerLimits:
    """With the KV capacity that was asked for, or else one for a single ordinary context."""
    window = config.max_single_sequence_length or min(plan.context_window, _LOCAL_TOKENS)
    return _limits(config, plan, window, config.max_total_sequence_length or window)


def batch_size_of(config: EngineConfig) -> int:
    return config.max_num_sequence or _SEQUENCES[config.mode or "local"]


def size_engine(
    config: EngineConfig,
    plan: ModelPlan,
    available: int,
    measure: Callable[[SchedulerLimits], Footprint],
    quantization: str | None,
    fair_share: int | None = None,
) -> Sizing:
    """An inferred cache grows beyond one window only within a `fair_share` of bytes."""
    window = config.max_single_sequence_length or plan.context_window
    if window > plan.context_window:
        raise ConfigError(
            f"max_single_sequence_length is {window}, "
            f"but the model's window is {plan.context_window}."
        )
    state_kind = _state_kind(config, plan)
    # A source and its reply each have a window.
    parts = 1 if plan.source is None else 2
    sequences = batch_size_of(config)
    fewest, wanted = _token_range(config, window, sequences, parts)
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
            remedies = _remedies(footprint, usable, share, quantization)
            raise ModelLoadError(f"{name} needs {needs}, but may use only {limit}. Try {remedies}.")
        return tokens

    footprint, share = measure(limits_for(wanted)), memory_share(config)
    usable = int(available * share)
    limit = f"{readable_size(usable)}: {100 * share:g}% of the {readable_size(available)} available"
    if fair_share is not None:
        least = max(fewest, parts * min(window, _LOCAL_TOKENS))
        usable = min(usable, max(fair_share, footprint.total(limits_for(least).capacity.pages)))
    tokens = most_tokens("Stage 0" if footprint.stages else "The model", footprint, usable, limit)
    for name, own, room in footprint.stages:
        tokens = min(tokens, most_tokens(name, own, room, readable_size(room)))
    limits = limits_for(tokens)
    window = min(window, tokens // parts)
    filled = replace(
        config,
        gpu_memory_utilization=share,
        max_num_sequence=sequences,
        max_total_sequence_length=tokens,
        max_single_sequence_length=window,
        prefill_chunk_size=limits.chunk_tokens,
        prefix_cache_max_num_recycling_seqs=_kept_sequences(config),
        kv_state_kind=state_kind,
    )
    return Sizing(filled, limits, window, plan.context_window, footprint)


def _limits(config: EngineConfig, plan: ModelPlan, window: int, tokens: int) -> SchedulerLimits:
    sequences, kept = batch_size_of(config), _kept_sequences(config)
    chunk = config.prefill_chunk_size or min(_CHUNK_TOKENS, window)
    groups = (GroupLimits(state, _pages(state, tokens, sequences, chunk)) for state in plan.state)
    return SchedulerLimits(
        sequences=sequences,
        chunk_tokens=chunk,
        groups=tuple(groups),
        kept_sequences=None if kept == -1 else kept,
        mixes_phases=config.prefill_mode == "hybrid",
        input_rows=_input_rows(plan, window),
    )


def _state_kind(config: EngineConfig, plan: ModelPlan) -> Literal["kv_cache", "rnn_state"]:
    is_recurrent = {group.kind for group in plan.state} == {"recurrent"}
    if config.kv_state_kind not in (None, "rnn_state" if is_recurrent else "kv_cache"):
        raise ConfigError(
            f"kv_state_kind is {config.kv_state_kind!r}, which this model does not have."
        )
    return "rnn_state" if is_recurrent else "kv_cache"


def _pages(state: StateGroup, tokens: int, sequences: int, chunk: int) -> int:
    """Beyond what the running sequences hold, a group keeps some room for the prefix cache."""
    if state.kind == "recurrent":
        return min(_STATES_A_SEQUENCE * sequences, max(2, tokens // _TOKENS_A_STATE))
    held = most_pages_held(state, chunk)
    return pages_for(tokens) if held is None else min(pages_for(tokens), 2 * sequences * held)


def _input_rows(plan: ModelPlan, window: int) -> int:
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
    if config.mode == "local":
        return fewest, max(fewest, parts * min(window, _LOCAL_TOKENS))
    return fewest, parts * window


def _kept_sequences(config: EngineConfig) -> int:
    if config.prefix_cache_mode == "disable":
        return 0
    kept = config.prefix_cache_max_num_recycling_seqs
    return -1 if kept is None else kept


def _needs(footprint: Footprint, tokens: int, cache: int) -> str:
    return (
        f"{readable_size(footprint.weights + cache + footprint.buffers)} "
        f"(parameters {readable_size(footprint.weights)}, "
        f"KV cache {readable_size(cache)} for {tokens} tokens, "
        f"buffers {readable_size(footprint.buffers)})"
    )


def _remedies(footprint: Footprint, usable: int, share: float, quantization: str | None) -> str:
    remedies = []
    if footprint.weights + footprint.buffers < usable:
        remedies.append("a lower max_total_sequence_length or max_single_sequence_length")
    if quantization != "q4":
        remedies.append("quantization q4" if quantization else "quantization q8 or q4")
    if footprint.buffers > footprint.weights / 10:
        remedies.append("a lower prefill_chunk_size or max_num_sequence")
    if share < 1:
        remedies.append("a higher gpu_memory_utilization")
    return "; ".join([*remedies, "or a smaller model"])
