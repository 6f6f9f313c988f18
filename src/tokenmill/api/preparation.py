"""All that precedes loading: a model is fetched, planned and fitted to the memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tokenmill.api.config import size_in_bytes, warn_of_idle_settings
from tokenmill.api.runnable import LoadOptions, Runnable, open_runnable
from tokenmill.api.sampling_options import SamplingResolver
from tokenmill.api.sizing import Sizing, size_engine
from tokenmill.ir.plan import ModelPlan
from tokenmill.text.grammar.compiler import KEPT_GRAMMAR_BYTES
from tokenmill.text.tokenizer import Tokenizer

# An estimate for the tokenizer, its copy for hidden control tokens, and the grammars' index.
_TEXT_BYTES_A_TOKEN = 1200
# Templates and the requests in flight.
_FIXED_TEXT_BYTES = 8_000_000


@dataclass(frozen=True)
class Allowance:
    """Bytes of a budget that several models share."""

    most: int
    fair: int


@dataclass(frozen=True)
class PreparedModel:
    options: LoadOptions
    runnable: Runnable
    sizing: Sizing
    tokenizer: Tokenizer
    sampling: SamplingResolver
    adapter_sampling: Sequence[SamplingResolver]

    @property
    def total_bytes(self) -> int:
        """The most of the host's memory that the loaded model will hold."""
        own = 0 if self.runnable.has_own_memory else self.sizing.total_bytes
        return own + _bytes_beside(self.options, self.runnable.plan)


def prepare_model(
    options: LoadOptions, allowance: Allowance | None = None, path: Path | None = None
) -> PreparedModel:
    warn_of_idle_settings(options.config)
    budget = None if allowance is None else partial(_usable_bytes, options, allowance)
    model = open_runnable(options, path, budget)
    config, available, fair = options.config, model.available_memory, None
    if allowance is not None and not model.has_own_memory:
        beside = _bytes_beside(options, model.plan)
        available, fair = max(0, allowance.most - beside), allowance.fair - beside
        config = replace(config, gpu_memory_utilization=config.gpu_memory_utilization or 1.0)
    elif allowance is not None:
        fair = available * allowance.fair // allowance.most  # Leaves a card room for the others.
    sizing = size_engine(config, model.plan, available, model.footprint, options.quantization, fair)
    tokenizer = Tokenizer(model.checkpoint.vocabulary.tokenizer)
    sampling, *adapter_sampling = (
        SamplingResolver(checkpoint, tokenizer, model.plan, options.defaults)
        for checkpoint in (model.checkpoint, *model.adapter_checkpoints)
    )
    return PreparedModel(options, model, sizing, tokenizer, sampling, adapter_sampling)


def _usable_bytes(options: LoadOptions, allowance: Allowance, plan: ModelPlan) -> int:
    """What sizing will let the weights, the KV cache and the buffers take of the host's memory."""
    share = options.config.gpu_memory_utilization or 1.0
    return int(share * max(0, allowance.most - _bytes_beside(options, plan)))


def _bytes_beside(options: LoadOptions, plan: ModelPlan) -> int:
    text = _FIXED_TEXT_BYTES + _TEXT_BYTES_A_TOKEN * plan.vocabulary_size
    text += KEPT_GRAMMAR_BYTES if plan.task == "generate" else 0
    return text + (size_in_bytes(options.config, "kv_cache_host_size") or 0)
