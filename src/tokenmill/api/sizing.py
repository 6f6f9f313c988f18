"""Infers batch size, cache capacity and chunk size from the mode and the available memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.api.config import EngineConfig
from tokenmill.contracts.backend import Footprint
from tokenmill.contracts.batch import PAGE_TOKENS, pages_for
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.contracts.progress import readable_size
from tokenmill.scheduler.scheduler import SchedulerLimits

_SEQUENCES = {"interactive": 1, "local": 4, "server": 128}
_LOCAL_TOKENS = 8192
_CHUNK_TOKENS = 512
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

    def describe(self) -> str:
        config, footprint = self.config, self.footprint
        cache = footprint.page * self.limits.pages
        window = f"context {self.context_window}"
        if self.context_window < self.model_window:
            window += f" (of the model's {self.model_window})"
        return (
            f"mode {config.mode}: batch size {self.limits.sequences}, {window}, "
            f"KV capacity {config.max_total_sequence_length}, chunk {self.limits.chunk_tokens}\n"
            f"memory up to {readable_size(footprint.weights + cache + footprint.buffers)}: "
            f"parameters {readable_size(footprint.weights)}, KV cache {readable_size(cache)}, "
            f"buffers {readable_size(footprint.buffers)}"
        )


def size_engine(
    config: EngineConfig,
    model_window: int,
    available: int,
    measure: Callable[[int, int], Footprint],
    quantization: str | None,
) -> Sizing:
    """`measure` gives the footprint for a number of rows and of output rows."""
    window = config.max_single_sequence_length or model_window
    if window > model_window:
        raise ConfigError(
            f"max_single_sequence_length is {window}, but the model's window is {model_window}."
        )
    sequences = config.max_num_sequence or _SEQUENCES[config.mode or "local"]
    fewest, wanted = _token_range(config, window, sequences)
    chunk = config.prefill_chunk_size or min(_CHUNK_TOKENS, window, wanted)
    kept = _kept_sequences(config)
    limits = SchedulerLimits(
        sequences, chunk, 0, None if kept == -1 else kept, config.prefill_mode == "hybrid"
    )

    footprint = measure(limits.capacity.rows, limits.capacity.out_rows)
    share = config.gpu_memory_utilization or _MEMORY_SHARE
    spare = int(available * share) - footprint.weights - footprint.buffers
    tokens = min(wanted, spare // footprint.page * PAGE_TOKENS)
    if tokens < fewest:
        raise ModelLoadError(_refusal(footprint, fewest, available, share, quantization))

    filled = replace(
        config,
        gpu_memory_utilization=share,
        max_num_sequence=sequences,
        max_total_sequence_length=tokens,
        max_single_sequence_length=min(window, tokens),
        prefill_chunk_size=chunk,
        prefix_cache_max_num_recycling_seqs=kept,
        kv_state_kind="kv_cache",
    )
    limits = replace(limits, pages=pages_for(tokens))
    return Sizing(filled, limits, min(window, tokens), model_window, footprint)


def _token_range(config: EngineConfig, window: int, sequences: int) -> tuple[int, int]:
    """The smallest KV capacity that honours the settings, and the one that the mode would like."""
    if explicit := config.max_total_sequence_length:
        if (config.max_single_sequence_length or 0) > explicit:
            raise ConfigError(
                f"max_single_sequence_length is {config.max_single_sequence_length}, which does "
                f"not fit max_total_sequence_length ({explicit})."
            )
        return explicit, explicit
    fewest = config.max_single_sequence_length or min(window, _FEWEST_TOKENS)
    if config.mode == "server":
        return fewest, sequences * window
    if config.mode == "local":
        return fewest, max(fewest, min(window, _LOCAL_TOKENS))
    return fewest, window


def _kept_sequences(config: EngineConfig) -> int:
    if config.prefix_cache_mode == "disable":
        return 0
    kept = config.prefix_cache_max_num_recycling_seqs
    return -1 if kept is None else kept


def _refusal(
    footprint: Footprint, tokens: int, available: int, share: float, quantization: str | None
) -> str:
    cache = pages_for(tokens) * footprint.page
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
