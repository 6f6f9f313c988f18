"""Chooses and opens the source of drafts that the settings ask for."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.api.config import EngineConfig
from tokenmill.api.opening import find_recipe, open_model
from tokenmill.contracts.backend import Backend, Capacity, Footprint, NativeExecutor, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.engine.speculation.drafter import Drafter
from tokenmill.engine.speculation.heads import EagleDrafter, MedusaDrafter, state_page_bytes
from tokenmill.engine.speculation.lookup import LookupDrafter
from tokenmill.engine.speculation.shadow import lending_group, shadow_capacity
from tokenmill.engine.speculation.small_model import SmallModelDrafter
from tokenmill.ir.ops import Branches
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.huggingface.heads import HeadWeights, StoredHead, read_head
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.models.config import Config, Tap, Wishes
from tokenmill.models.heads import plan_head, taps_of
from tokenmill.scheduler.scheduler import SchedulerLimits

logger = logging.getLogger(__name__)

_MODES = {"eagle": "eagle", "eagle3": "eagle", "medusa": "medusa"}
# Sizes of one family differ in a few control tokens and in padding.
_MOST_EXTRA_TOKENS = 1024


@dataclass(frozen=True)
class Drafting:
    description: str
    start: Callable[[NativeExecutor, SchedulerLimits], Drafter] | None
    """Given the loaded target. None where there is no speculation."""
    add_footprint: Callable[[Footprint, SchedulerLimits], Footprint] = lambda own, limits: own
    model: tuple[ModelPlan, WeightSource] | None = None


@dataclass(frozen=True)
class Target:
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
    """Explains why a model cannot be read, if it is a head."""
    head = None
    with contextlib.suppress(ModelLoadError):
        head = read_head(path)
    if head is not None:
        raise ModelLoadError(
            f"{path} is a draft head. Load its model, and give it as --draft-model."
        )


class DraftRequest:
    """It comes before the target's plan, since a head needs states that others do not keep."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._path: Path | None = None
        self._head: StoredHead | None = None
        if not config.additional_models:
            return
        entry = config.additional_models[0]
        self._path = locate(os.fspath(entry[0] if isinstance(entry, tuple | list) else entry))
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
            return without_drafts(config, "recurrent state cannot take a token back")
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
    return Config(head.config, str(head.config_path), Wishes(stored_tensors=head.tensors.arrays))


def _small_model(path: Path, target: Target, config: EngineConfig) -> Drafting:
    model = open_model(str(path), target.quantization)
    plan = model.plan.with_cache_format(config.kv_cache_dtype)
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
    plan = head.plan.with_cache_format(config.kv_cache_dtype)
    tokens = stored.target_tokens(plan.vocabulary_size, target.plan.vocabulary_size)
    own_specs = {name: spec for name, spec in plan.weights.items() if name not in head.borrowed}
    recipe = None if target.quantization is None else find_recipe(target.quantization)
    own = CheckpointWeights(stored.tensors, replace(plan, weights=own_specs), recipe)
    weights = HeadWeights(own, target.weights)

    def start(executor: NativeExecutor, limits: SchedulerLimits) -> Drafter:
        loaded = target.backend.load(plan, weights, _capacity(plan, limits, config))
        choice = plan.programs["main"].ops[-1]
        if isinstance(choice, Branches):
            return MedusaDrafter(loaded, plan, executor, limits, len(choice.programs))
        return EagleDrafter(loaded, plan, executor, limits, tokens)

    states = state_page_bytes(target.plan.programs["main"].taps[0].width)
    add_footprint = _footprint_adder(target.backend, plan, weights, config, states)
    return Drafting(stored.kind, start, add_footprint, (plan, weights))


def _capacity(plan: ModelPlan, limits: SchedulerLimits, config: EngineConfig) -> Capacity:
    return shadow_capacity(limits, len(plan.state), config.spec_tree_width)


def _footprint_adder(
    backend: Backend, plan: ModelPlan, weights: WeightSource, config: EngineConfig, page_bytes: int
) -> Callable[[Footprint, SchedulerLimits], Footprint]:
    def add(target: Footprint, limits: SchedulerLimits) -> Footprint:
        own = backend.footprint(plan, weights, _capacity(plan, limits, config))
        pages = list(target.pages)
        pages[lending_group(limits)] += sum(own.pages) + page_bytes
        return replace(
            target,
            weights=target.weights + own.weights,
            buffers=target.buffers + own.buffers,
            pages=tuple(pages),
        )

    return add
