"""Chooses and opens the source of drafts that the settings ask for."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokenmill.config.engine import EngineConfig, draft_model_of, rank_count
from tokenmill.contracts.backend import (
    Backend,
    Capacity,
    Footprint,
    LendingBackend,
    NativeExecutor,
    WeightSource,
)
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.engine.speculation.draft_cache import draft_cache_capacity, paged_group
from tokenmill.engine.speculation.drafter import Drafter
from tokenmill.engine.speculation.heads import EagleDrafter, MedusaDrafter, state_page_bytes
from tokenmill.engine.speculation.lookup import LookupDrafter
from tokenmill.engine.speculation.small_model import SmallModelDrafter
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.ir.arrays import I32
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Checkpoint, Vocabulary
from tokenmill.loaders.huggingface.heads import HeadWeights, StoredHead, read_head
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.loading.checkpoints import find_recipe, open_model
from tokenmill.loading.mtp import has_mtp, open_mtp
from tokenmill.loading.opened import OpenedModel
from tokenmill.loading.sizing import draft_states, lookup_capacity
from tokenmill.models.config import Config, Overrides, Tap
from tokenmill.models.draft_heads import DraftHead, plan_head, taps_of
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.step_budget import EXTRA_OUT_ROWS

logger = logging.getLogger(__name__)

_MODES = {"eagle": "eagle", "eagle3": "eagle", "medusa": "medusa"}
# Sizes of one family differ in a few control tokens and in padding.
_MOST_EXTRA_TOKENS = 1024
_MTP_NOT_USED = "The model's MTP head is not used: %s"


AddFootprint = Callable[[Footprint, SchedulerLimits], Footprint]


@dataclass(frozen=True)
class Drafting:
    """The chosen sources of draft tokens, before they are loaded."""

    description: str
    start: Callable[[NativeExecutor, SchedulerLimits], Speculator] | None
    """Loads the drafters beside the target's executor. It is None without speculation."""
    add_footprint: AddFootprint = lambda own, limits: own
    """Adds the memory of a draft model or head to the target's."""
    model: tuple[ModelPlan, WeightSource] | None = None
    fallback: "Drafting | None" = None
    """What to do with less memory, unless the user has asked for these drafts."""


@dataclass(frozen=True)
class _DraftModel:
    """A draft model or head, before it is loaded."""

    description: str
    plan: ModelPlan
    weights: WeightSource
    drafter: Callable[[NativeExecutor, NativeExecutor, SchedulerLimits], Drafter]
    """Takes its own executor, and then the target's."""
    hidden_page_bytes: int = 0
    """Of the target's hidden states, for each page of its KV cache."""
    borrowed: frozenset[str] = frozenset()
    """The plan's weights that are the target's."""


@dataclass(frozen=True)
class Target:
    """The model whose tokens are drafted, and the back end that a draft model runs on."""

    backend: Backend
    base: OpenedModel
    """The model without its adapters, which `plan` and `weights` have."""
    plan: ModelPlan
    weights: WeightSource
    quantization: str | None


def without_drafts(config: EngineConfig, reason: str) -> Drafting:
    if config.speculative_mode not in ("auto", "disable") or config.additional_models:
        logger.warning("Speculation is off: %s.", reason)
    for name in ("spec_draft_length", "spec_tree_width"):
        if getattr(config, name) != getattr(EngineConfig, name):
            logger.warning("%s has no effect without speculation: %s.", name, reason)
    return Drafting("off" if config.speculative_mode == "disable" else f"off ({reason})", None)


def refuse_head(path: Path) -> None:
    """Raise a clearer error if the model that cannot be read is an EAGLE or Medusa head."""
    head = None
    with contextlib.suppress(ModelLoadError):
        head = read_head(path)
    if head is not None:
        raise ModelLoadError(
            f"{path} is a draft head. Load its model, and give it as --draft-model."
        )


class DraftRequest:
    """The draft model or head that the options name, or else the checkpoint's own MTP head.

    It is read before the target is planned, since a head needs the target to output hidden states.
    """

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        self._path: Path | None = None
        self._head: StoredHead | None = None
        self._has_mtp = False
        if (name := draft_model_of(config)) is None:
            self._has_mtp = config.speculative_mode in ("auto", "mtp") and has_mtp(checkpoint)
            if config.speculative_mode == "mtp" and not self._has_mtp:
                raise ConfigError(
                    "speculative_mode is 'mtp', but this model's files hold no MTP head that "
                    "tokenmill can run. Leave it out."
                )
            return
        self._path = locate(name)
        self._head = read_head(self._path)
        mode = "small_draft" if self._head is None else _MODES[self._head.kind]
        if config.speculative_mode not in ("auto", mode):
            raise ConfigError(
                f"speculative_mode is {config.speculative_mode!r}, "
                f"but {self._path} is for {mode!r}."
            )

    @property
    def taps(self) -> tuple[Tap, ...]:
        if self._has_mtp:
            return ("final",)
        return () if self._head is None else taps_of(self._head.kind, _config_of(self._head))

    def open(self, target: Target) -> Drafting:
        config, plan = self._config, target.plan
        if config.speculative_mode == "disable":
            return without_drafts(config, "it is disabled")
        if plan.task != "generate":
            return without_drafts(config, "the model generates no text")
        if _is_recurrent(plan):
            if self._path is not None and all(group.kind == "recurrent" for group in plan.state):
                return without_drafts(config, "a draft model needs a target with attention")
            if config.spec_tree_width > 1:
                logger.warning("spec_tree_width has no effect: recurrent state cannot branch.")
        if config.speculative_mode == "mtp":
            return _with_model(_mtp_head(target, config), target, config)
        if self._has_mtp:
            return _with_default_mtp(target, config)
        if self._path is None:
            return _lookup_alone(target, config)
        if plan.source is not None:
            raise ConfigError("An encoder-decoder model takes no draft model. Leave it out.")
        if self._head is None:
            return _with_model(_small_model(self._path, target), target, config)
        return _with_model(_stored_head(self._head, target), target, config)


def _with_default_mtp(target: Target, config: EngineConfig) -> Drafting:
    """The user did not ask for the MTP head, so a faulty head gives a warning and no error."""
    lookup = _lookup_alone(target, config)
    try:
        drafting = _with_model(_mtp_head(target, config), target, config)
    except ModelLoadError as error:
        logger.warning(_MTP_NOT_USED, error)
        return lookup

    def start(executor: NativeExecutor, limits: SchedulerLimits) -> Speculator:
        assert drafting.start is not None
        try:
            return drafting.start(executor, limits)
        except ModelLoadError as error:
            logger.warning(_MTP_NOT_USED, error)
            return _speculator(None, target, config)

    fallback = replace(lookup, description="ngram (the memory is too small for the MTP head)")
    return replace(drafting, start=start, fallback=fallback)


def _lookup_alone(target: Target, config: EngineConfig) -> Drafting:
    fallback = None
    is_default = config.speculative_mode == "auto" and not config.spec_draft_length
    if is_default and _is_recurrent(target.plan):
        fallback = Drafting("off (the memory is too small for the recurrent state of drafts)", None)
    return Drafting("ngram", lambda *_: _speculator(None, target, config), fallback=fallback)


def _with_model(model: _DraftModel, target: Target, config: EngineConfig) -> Drafting:
    backend, plan, weights = target.backend, model.plan, model.weights
    lending = None
    if model.borrowed and rank_count(config) == 1 and isinstance(backend, LendingBackend):
        own_specs = {n: spec for n, spec in plan.weights.items() if n not in model.borrowed}
        lending, plan = backend, replace(plan, weights=own_specs)

    def start(executor: NativeExecutor, limits: SchedulerLimits) -> Speculator:
        capacity = _capacity(plan, limits, config)
        if lending is None:
            own = backend.load(plan, weights, capacity)
        else:
            own = lending.load_beside(executor, plan, weights, capacity)
        return _speculator(model.drafter(own, executor, limits), target, config)

    def add_footprint(total: Footprint, limits: SchedulerLimits) -> Footprint:
        own = backend.footprint(plan, weights, _capacity(plan, limits, config))
        pages = list(total.pages)
        pages[paged_group(limits)] += sum(own.pages) + model.hidden_page_bytes
        return replace(
            total,
            weights=total.weights + own.weights,
            buffers=total.buffers + own.buffers,
            pages=tuple(pages),
        )

    description = model.description + (" and ngram" if lookup_capacity(config) else "")
    return Drafting(description, start, add_footprint, (model.plan, weights))


def _speculator(model: Drafter | None, target: Target, config: EngineConfig) -> Speculator:
    capacity = lookup_capacity(config)
    lookup = LookupDrafter(capacity) if capacity else None
    # More draft tokens would take the recurrent state's pages from the prefix cache.
    most_rows = draft_states(config) if _is_recurrent(target.plan) else EXTRA_OUT_ROWS
    return Speculator(lookup, model, config.spec_draft_length, config.spec_tree_width, most_rows)


def _is_recurrent(plan: ModelPlan) -> bool:
    return any(group.kind == "recurrent" for group in plan.state)


def _config_of(head: StoredHead) -> Config:
    return Config(head.config, str(head.config_path), Overrides(stored_tensors=head.tensors.arrays))


def _small_model(path: Path, target: Target) -> _DraftModel:
    model = open_model(str(path), target.quantization)
    plan = model.plan.with_cache_format(target.plan.cache_format)
    if plan.images is not None:  # A drafter is shown no pictures, so its tower need not load.
        plan = replace(plan, programs={"main": plan.programs["main"]}, images=None)
        plan = plan.without_unused_weights()
    if plan.task != "generate" or plan.source is not None or _is_recurrent(plan):
        raise ModelLoadError(
            f"{path} cannot be a draft model: it must be a decoder without recurrent layers."
        )
    _check_vocabulary(path, model.checkpoint.vocabulary, target.base.checkpoint.vocabulary)

    def drafter(own: NativeExecutor, _: NativeExecutor, limits: SchedulerLimits) -> Drafter:
        return SmallModelDrafter(own, plan, target.plan, limits)

    return _DraftModel(f"small_draft ({model.formats})", plan, model.weights, drafter)


def _check_vocabulary(path: Path, draft: Vocabulary, target: Vocabulary) -> None:
    sizes = [vocabulary.tokenizer.get_vocab_size() for vocabulary in (draft, target)]
    problem = f"it has {sizes[0]} tokens, not {sizes[1]}"
    if max(sizes) - min(sizes) <= _MOST_EXTRA_TOKENS:
        for token in range(min(sizes)):
            own, wanted = draft.tokenizer.id_to_token(token), target.tokenizer.id_to_token(token)
            if own != wanted and not any(str(t).startswith("[PAD") for t in (own, wanted)):
                problem = f"its token {token} is {own!r}, not {wanted!r}"
                break
        else:
            return
    raise ModelLoadError(f"The draft model {path} has another vocabulary: {problem}.")


def _stored_head(stored: StoredHead, target: Target) -> _DraftModel:
    head = plan_head(stored.kind, _config_of(stored), target.plan)
    tokens = stored.target_tokens(head.plan.vocabulary_size, target.plan.vocabulary_size)
    recipe = None if target.quantization is None else find_recipe(target.quantization)
    own = CheckpointWeights(stored.tensors, replace(head.plan, weights=head.own_weights), recipe)
    return _head(stored.kind, head, own, tokens, target)


def _mtp_head(target: Target, config: EngineConfig) -> _DraftModel:
    mtp = open_mtp(target.base, target.plan, config.max_single_sequence_length)
    tokens = np.arange(target.plan.vocabulary_size, dtype=np.int32)
    return _head("mtp", mtp.head, mtp.weights, tokens, target)


def _head(
    kind: str, head: DraftHead, own: WeightSource, tokens: I32, target: Target
) -> _DraftModel:
    """`tokens` has the target's token for each of the head's logits."""
    plan = head.plan.with_cache_format(target.plan.cache_format)

    def drafter(loaded: NativeExecutor, model: NativeExecutor, limits: SchedulerLimits) -> Drafter:
        if kind == "medusa":
            return MedusaDrafter(loaded, plan, model, limits)
        return EagleDrafter(loaded, plan, model, limits, tokens)

    hidden_page_bytes = state_page_bytes(target.plan.programs["main"].taps[0].width)
    borrowed = frozenset(plan.weights.keys() - head.own_weights.keys())
    weights = HeadWeights(own, target.weights, borrowed)
    return _DraftModel(kind, plan, weights, drafter, hidden_page_bytes, borrowed)


def _capacity(plan: ModelPlan, limits: SchedulerLimits, config: EngineConfig) -> Capacity:
    capacity = draft_cache_capacity(limits, len(plan.state), config.spec_tree_width)
    # Medusa keeps no state, and each of its programs takes one row for each sequence.
    return capacity if plan.state else replace(capacity, input_rows=limits.sequences)
