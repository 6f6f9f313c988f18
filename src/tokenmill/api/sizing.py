"""Infers batch size, cache capacity and chunk size from the mode and the available memory."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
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
        footprint = self.footprint
        cache = footprint.of_state(self.limits.capacity.pages)
        return footprint.weights + cache + footprint.buffers

    def describe(self) -> str:
        config, footprint = self.config, self.footprint
        cache = footprint.of_state(self.limits.capacity.pages)
        window = f"context {self.context_window}"
        if self.context_window < self.model_window:
            window += f" (of the model's {self.model_window})"
        return (
            f"mode {config.mode}: batch size {self.limits.sequences}, {window}, "
            f"KV capacity {config.max_total_sequence_length}, chunk {self.limits.chunk_tokens}\n"
            f"memory up to {readable_size(self.total_bytes)}: "
            f"parameters {readable_size(footprint.weights)}, KV cache {readable_size(cache)}, "
            f"buffers {readable_size(footprint.buffers)}"
        )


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
    chunk = config.prefill_chunk_size or min(_CHUNK_TOKENS, window)
    kept = _kept_sequences(config)

    def limits_for(tokens: int) -> SchedulerLimits:
        groups = tuple(
            GroupLimits(state, _pages(state, tokens, sequences, chunk)) for state in plan.state
        )
        mixes_phases = config.prefill_mode == "hybrid"
        return SchedulerLimits(
            sequences,
            chunk,
            groups,
            None if kept == -1 else kept,
            mixes_phases,
            _input_rows(plan, window),
        )

    def state_bytes(tokens: int) -> int:
        return footprint.of_state(limits_for(tokens).capacity.pages)

    footprint = measure(limits_for(wanted))
    share = config.gpu_memory_utilization or _MEMORY_SHARE
    spare = int(available * share) - footprint.weights - footprint.buffers
    if fair_share is not None:
        fair = fair_share - footprint.weights - footprint.buffers
        least = max(fewest, parts * min(window, _LOCAL_TOKENS))
        spare = min(spare, max(fair, state_bytes(least)))
    room = min(spare, max(footprint.most_inferred_state, state_bytes(fewest)))
    tokens = bisect_right(range(wanted + 1), room, key=state_bytes) - 1
    if tokens < fewest:
        raise ModelLoadError(
            _refusal(footprint, fewest, state_bytes(fewest), available, share, quantization)
        )
    window = min(window, tokens // parts)
    filled = replace(
        config,
        gpu_memory_utilization=share,
        max_num_sequence=sequences,
        max_total_sequence_length=tokens,
        max_single_sequence_length=window,
        prefill_chunk_size=chunk,
        prefix_cache_max_num_recycling_seqs=kept,
        kv_state_kind=state_kind,
    )
    return Sizing(filled, limits_for(tokens), window, plan.context_window, footprint)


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


def _refusal(
    footprint: Footprint,
    tokens: int,
    cache: int,
    available: int,
    share: float,
    quantization: str | None,
) -> str:
    remedies = []
    if footprint.weights + footprint.buffers < available * share:
        remedies.append("a lower max_total_sequence_length or max_single_sequence_length")
    if quantization != "q4":
        remedies.append("quantization q4" if quantization else "quantization q8 or q4")
    if footprint.buffers > footprint.weights / 10:
        remedies.append("a lower prefill_chunk_size or max_num_sequence")
    if share < 1:
        remedies.append("a higher gpu_memory_utilization")
    return (
        f"The model needs {readable_size(footprint.weights + cache + footprint.buffers)} "
        f"(parameters {readable_size(footprint.weights)}, "
        f"KV cache {readable_size(cache)} for {tokens} tokens, "
        f"buffers {readable_size(footprint.buffers)}), "
        f"but may use only {readable_size(int(available * share))}: "
        f"{100 * share:g}% of the {readable_size(available)} available. "
        f"Try {'; '.join([*remedies, 'or a smaller model'])}."
    )
