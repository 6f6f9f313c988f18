"""Chooses and opens the source of drafts that the settings ask for."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.config.engine import EngineConfig, draft_model_of
from tokenmill.contracts.backend import Backend, Capacity, Footprint, NativeExecutor, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.engine.speculation.draft_cache import draft_cache_capacity, paged_group
from tokenmill.engine.speculation.drafter import Drafter
from tokenmill.engine.speculation.heads import EagleDrafter, MedusaDrafter, state_page_bytes
from tokenmill.engine.speculation.lookup import LookupDrafter
from tokenmill.engine.speculation.small_model import SmallModelDrafter
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.huggingface.heads import HeadWeights, StoredHead, read_head
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.loading.checkpoints import find_recipe, open_model
from tokenmill.models.config import Config, Overrides, Tap
from tokenmill.models.draft_heads import plan_head, taps_of
from tokenmill.scheduler.scheduler import SchedulerLimits

logger = logging.getLogger(__name__)

_MODES = {"eagle": "eagle", "eagle3": "eagle", "medusa": "medusa"}
# Sizes of one family differ in a few control tokens and in padding.
_MOST_EXTRA_TOKENS = 1024


@dataclass(frozen=True)
class Drafting:
    """The chosen source of draft tokens, before it is loaded."""

    description: str
    start: Callable[[NativeExecutor, SchedulerLimits], Drafter] | None
    """Loads the drafter beside the target's executor. It is None without speculation."""
    add_footprint: Callable[[Footprint, SchedulerLimits], Footprint] = lambda own, limits: own
    """Adds the drafter's memory to the target's."""
    model: tuple[ModelPlan, WeightSource] | None = None


@dataclass(frozen=True)
class Target:
    """The model whose tokens are drafted, and the back end that a draft model runs on."""

    backend: Backend
    plan: ModelPlan
    weights: WeightSource
    vocabulary: Vocabulary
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
    """The draft model or head that the options name.

    It is read before the target is planned, since a head needs the target to output hidden states.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._path: Path | None = None
        self._head: StoredHead | None = None
        if (name := draft_model_of(config)) is None:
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
        return () if self._head is None else taps_of(self._head.kind, _config_of(self._head))

    def open(self, target: Target) -> Drafting:
        config, plan = self._config, target.plan
        if config.speculative_mode == "disable":
            return without_drafts(config, "it is disabled")
        if plan.task != "generate":
            return without_drafts(config, "the model generates no text")
        if _is_recurrent(plan):
            # Each guess takes a page with the whole state, so the cache is sized by their number.
            if not config.spec_draft_length:
                return without_drafts(config, "recurrent state needs a spec_draft_length")
            if self._path is not None and all(group.kind == "recurrent" for group in plan.state):
                return without_drafts(config, "a draft model needs a target with attention")
            if config.spec_tree_width > 1:
                logger.warning("spec_tree_width has no effect: recurrent state cannot branch.")
        if self._path is None:
            return Drafting("ngram", lambda executor, limits: LookupDrafter())
        if plan.source is not None:
            raise ConfigError("An encoder-decoder model takes no draft model. Leave it out.")
        if self._head is None:
            return _small_model(self._path, target, config)
        return _head(self._head, target, config)


def _is_recurrent(plan: ModelPlan) -> bool:
    return any(group.kind == "recurrent" for group in plan.state)


def _config_of(head: StoredHead) -> Config:
    return Config(head.config, str(head.config_path), Overrides(stored_tensors=head.tensors.arrays))


def _small_model(path: Path, target: Target, config: EngineConfig) -> Drafting:
    model = open_model(str(path), target.quantization)
    plan = model.plan.with_cache_format(target.plan.cache_format)
    if plan.task != "generate" or plan.source is not None or _is_recurrent(plan):
        raise ModelLoadError(f"{path} cannot draft: that takes a decoder with attention alone.")
    _check_vocabulary(path, model.checkpoint.vocabulary, target.vocabulary)

    def start(executor: NativeExecutor, limits: SchedulerLimits) -> Drafter:
        own = target.backend.load(plan, model.weights, _capacity(plan, limits, config))
        return SmallModelDrafter(own, plan, target.plan, limits)

    add_footprint = _footprint_adder(target.backend, plan, model.weights, config, 0)
    return Drafting(f"small_draft ({model.formats})", start, add_footprint, (plan, model.weights))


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


def _head(stored: StoredHead, target: Target, config: EngineConfig) -> Drafting:
    head = plan_head(stored.kind, _config_of(stored), target.plan)
    plan = head.plan.with_cache_format(target.plan.cache_format)
    tokens = stored.target_tokens(plan.vocabulary_size, target.plan.vocabulary_size)
    own_specs = {name: spec for name, spec in plan.weights.items() if name not in head.borrowed}
    recipe = None if target.quantization is None else find_recipe(target.quantization)
    own = CheckpointWeights(stored.tensors, replace(plan, weights=own_specs), recipe)
    weights = HeadWeights(own, target.weights)

    def start(executor: NativeExecutor, limits: SchedulerLimits) -> Drafter:
        loaded = target.backend.load(plan, weights, _capacity(plan, limits, config))
        if stored.kind == "medusa":
            return MedusaDrafter(loaded, plan, executor, limits)
        return EagleDrafter(loaded, plan, executor, limits, tokens)

    states = state_page_bytes(target.plan.programs["main"].taps[0].width)
    add_footprint = _footprint_adder(target.backend, plan, weights, config, states)
    return Drafting(stored.kind, start, add_footprint, (plan, weights))


def _capacity(plan: ModelPlan, limits: SchedulerLimits, config: EngineConfig) -> Capacity:
    capacity = draft_cache_capacity(limits, len(plan.state), config.spec_tree_width)
    # Medusa keeps no state, and each of its programs takes one row for each sequence.
    return capacity if plan.state else replace(capacity, input_rows=limits.sequences)


def _footprint_adder(
    backend: Backend, plan: ModelPlan, weights: WeightSource, config: EngineConfig, page_bytes: int
) -> Callable[[Footprint, SchedulerLimits], Footprint]:
    def add(target: Footprint, limits: SchedulerLimits) -> Footprint:
        own = backend.footprint(plan, weights, _capacity(plan, limits, config))
        pages = list(target.pages)
        pages[paged_group(limits)] += sum(own.pages) + page_bytes
        return replace(
            target,
            weights=target.weights + own.weights,
            buffers=target.buffers + own.buffers,
            pages=tuple(pages),
        )

    return add
