"""Opens a model for packaging, and refuses what the packaged runtimes cannot do."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from tokenmill.backends.cpu.lowering import OPERATIONS
from tokenmill.backends.cpu.state import packaged_cache_format
from tokenmill.catalog.library_settings import options_with_settings
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.contracts.token_rules import TokenRules
from tokenmill.frontend.generation_config import missing_settings, read_defaults, read_rules
from tokenmill.frontend.sampling_options import spell_stops
from tokenmill.ir.ops.input import inputs_of
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.sources.locate import model_with_settings
from tokenmill.loading.architectures import describe_architecture, needs_transformers
from tokenmill.loading.checkpoints import open_checkpoint
from tokenmill.loading.load import check_state_options, resolve, text_overrides
from tokenmill.loading.opened import OpenedModel
from tokenmill.loading.options import LoadOptions
from tokenmill.text.tokenizer import Tokenizer

Target = Literal["native", "web"]

# Phones and browser tabs have little memory. An app may ask for more when it opens the package.
_CONTEXT_TOKENS = 4096
_CHUNK_TOKENS = 256
_OTHER_TASKS = {
    "classify": "scores texts",
    "tag": "labels tokens",
    "answer": "answers questions about a context",
    "caption": "describes images",
    "transcribe": "writes down speech",
}
# The defaults of a library model that a package cannot apply, each with the value that is off.
_OTHER_DEFAULTS = {"min_tokens": 0, "thinking_token_budget": -1, "num_beams": 1}


@dataclass(frozen=True)
class PackagedModel:
    name: str
    options: LoadOptions
    opened: OpenedModel
    tokenizer: Tokenizer
    context_window: int
    """The most tokens for which an app may open the package."""
    end_tokens: list[int]
    defaults: Mapping[str, Any]
    """Generation options by their usual names. `logit_bias` has the model's own bans and biases."""

    @property
    def context_tokens(self) -> int:
        return self.options.config.max_single_sequence_length or min(
            self.context_window, _CONTEXT_TOKENS
        )

    @property
    def chunk_tokens(self) -> int:
        return self.options.config.prefill_chunk_size or _CHUNK_TOKENS

    @property
    def cache_format(self) -> str:
        asked = self.options.config.kv_cache_dtype
        return packaged_cache_format(self.opened.has_integer_weights) if asked == "auto" else asked


def open_for_packaging(options: LoadOptions, target: Target, name: str | None) -> PackagedModel:
    source = str(options.config.model)
    if (created := model_with_settings(source)) is not None:
        options = options_with_settings(options, created)
    if options.lora:
        raise ConfigError("A package cannot hold adapters to choose from. --adapter merges one.")
    config = options.config
    resolved = resolve(replace(options, device="cpu", mmproj="none" if options.mmproj else None))
    family = describe_architecture(resolved.checkpoint.config)
    if needs_transformers(resolved.checkpoint):
        raise ModelLoadError(f"The target {target} cannot run {family}: it has no native kernels.")
    overrides = replace(text_overrides(config), image_refusal="a package takes only text")
    opened = open_checkpoint(resolved.path, resolved.checkpoint, options.quantization, overrides)
    plan = opened.plan
    if (refusal := _refusal(plan)) is not None:
        raise ModelLoadError(f"The target {target} cannot run {family}: {refusal}.")
    check_state_options(plan, config)
    window = config.max_single_sequence_length or plan.context_window
    if window > plan.context_window:
        raise ConfigError(
            f"The context window may be up to {plan.context_window} for this model, not {window}."
        )
    vocabulary = opened.checkpoint.vocabulary
    tokenizer, ends = Tokenizer(vocabulary.tokenizer), set(vocabulary.end_tokens)
    defaults: dict[str, Any] = {}
    if plan.task == "generate":
        defaults = _defaults(opened.checkpoint, options.defaults, ends, plan.vocabulary_size)
        if stops := defaults.pop("stop_token_ids", None):
            defaults["stop"] = [*defaults.get("stop", ()), *spell_stops(stops, tokenizer)]
        # A control token has no text, so a stop that spells one must match the token itself.
        spelled = {*defaults.get("stop", ()), *vocabulary.end_strings}
        ends |= {token for text, token in tokenizer.control_ids.items() if text in spelled}
    return PackagedModel(
        name=name or _short_name(source),
        options=options,
        opened=opened,
        tokenizer=tokenizer,
        context_window=window,
        end_tokens=sorted(token for token in ends if 0 <= token < plan.vocabulary_size),
        defaults=defaults,
    )


def _refusal(plan: ModelPlan) -> str | None:
    if plan.task in _OTHER_TASKS:
        return f"it {_OTHER_TASKS[plan.task]}, and a package can only generate or embed"
    if plan.source is not None:
        return "it is an encoder-decoder"
    if inputs := inputs_of(plan.programs[plan.chief_program]):
        return f"beside its tokens it takes {', '.join(inputs)}"
    lacking = OPERATIONS.refusal(plan)
    return None if lacking is None else f"the runtime lacks {lacking}"


def _defaults(
    checkpoint: Checkpoint, own: Mapping[str, Any], ends: set[int], vocabulary_size: int
) -> dict[str, Any]:
    """A library model's `own` defaults go over those of the generation config."""
    config, origin = checkpoint.generation_config, checkpoint.generation_origin
    rules = read_rules(config, origin, ends, vocabulary_size)
    biases = {run[0]: bias for run, bias in rules.sequence_bias.items() if len(run) == 1}
    longer = {run: bias for run, bias in rules.sequence_bias.items() if len(run) > 1}
    rest = replace(rules, sequence_bias=longer)
    refused = [
        field.name
        for field in fields(rest)
        if getattr(rest, field.name) != getattr(TokenRules(), field.name)
    ]
    if own.get("temperature") is None:
        refused += missing_settings(config)
    if refused:
        raise ModelLoadError(
            f"{origin} sets {', '.join(refused)}, which a package cannot apply. "
            "Package a copy of the model without that."
        )
    if named := [name for name, off in _OTHER_DEFAULTS.items() if own.get(name) not in (None, off)]:
        raise ConfigError(f"A package cannot apply the model's default for {', '.join(named)}.")
    given = {**read_defaults(config, origin), **own, "logit_bias": biases}
    return {name: value for name, value in given.items() if value is not None}


def _short_name(source: str) -> str:
    """No folder of this machine, and no secret of a URL, goes into a package that is published."""
    path = Path(source)
    if path.exists():
        return path.resolve().name.removesuffix(".gguf")
    return source.partition("?")[0].rstrip("/").rpartition("/")[2].removesuffix(".gguf")
