"""Lays a request's sampling options over the model's defaults."""

import logging
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokenmill.api.generation_config import missing_settings, read_max_length, read_rules
from tokenmill.api.options import CommonOptions, ModelDefaults, ServedDefaults, parse
from tokenmill.contracts.errors import BadRequestError, ConfigError, ModelLoadError
from tokenmill.contracts.request import SamplingParams
from tokenmill.contracts.token_rules import TokenRules
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.text.tokenizer import Tokenizer, repair

logger = logging.getLogger(__name__)


class SamplingResolver:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        plan: ModelPlan,
        served: ServedDefaults,
    ) -> None:
        self._control_ids = tokenizer.control_ids
        self._vocabulary_size = vocabulary_size = plan.vocabulary_size
        # An end token that the model cannot produce needs no watching.
        ends = checkpoint.vocabulary.end_tokens
        self.end_tokens = frozenset(token for token in ends if 0 <= token < vocabulary_size)
        self._end_strings = checkpoint.vocabulary.end_strings
        config, origin = checkpoint.generation_config, checkpoint.generation_origin
        own = read_defaults(config, origin)
        self._rules = read_rules(config, origin, self.end_tokens, vocabulary_size)
        if missing := missing_settings(config):
            logger.warning(
                "%s sets %s, which is not supported. A request needs a temperature, and then "
                "runs without it.",
                origin,
                ", ".join(missing),
            )
        # A temperature of the server's or the caller's says that the model's method is not wanted.
        self._missing = missing if served.get("temperature") is None else []
        # For a decoder alone, max_length includes the prompt, which is the context window's job.
        if plan.source is not None and (length := read_max_length(config, origin)):
            room = max(1, length - len(plan.source.start_tokens))
            own["max_tokens"] = own.get("max_tokens") or room
        given = {name: value for name, value in served.items() if value is not None}
        self._defaults: dict[str, Any] = {**own, **given}
        if spelled := _spell_stops(served.get("stop_token_ids") or [], tokenizer):
            self._defaults["stop"] = [*(self._defaults.get("stop") or ()), *spelled]

    def resolve(
        self,
        options: CommonOptions,
        max_tokens: int | None,
        top_logprobs: int | None,
        prompt_top_logprobs: int | None,
    ) -> SamplingParams:
        if self._missing and options.get("temperature") is None and max_tokens != 0:
            raise BadRequestError(
                f"The model's generation config sets {', '.join(self._missing)}, which is not "
                "supported. Give a temperature to generate without it.",
                "temperature",
            )
        values: dict[str, Any] = _model_values(self._defaults) | _model_values(options)
        if not 0 < values.get("top_k", 0) < self._vocabulary_size:
            values["top_k"] = 0
        min_tokens = options.get("min_tokens") or 0
        if max_tokens is not None and min_tokens > max_tokens:
            raise BadRequestError(
                f"min_tokens is {min_tokens}, which is more than max_tokens ({max_tokens}).",
                "min_tokens",
            )
        if max_tokens is None and (default := self._defaults.get("max_tokens")):
            max_tokens = max(default, min_tokens)
        format = options.get("response_format")
        is_constrained = (format is not None and format["type"] != "text") or options.get("tools")
        if options.get("min_tokens") is None and not is_constrained:
            min_tokens = self._defaults.get("min_tokens", 0)
        if max(top_logprobs or 0, prompt_top_logprobs or 0) > self._vocabulary_size:
            raise BadRequestError("The vocabulary has fewer tokens than that.", "top_logprobs")
        logit_bias = options.get("logit_bias") or {}
        self.check_tokens(logit_bias, "logit_bias")
        stop = self._defaults.get("stop") if options.get("stop") is None else options["stop"]
        end_strings = () if options.get("ignore_eos") else self._end_strings
        stops = tuple(map(repair, (*(stop or ()), *end_strings)))
        # A control token has no text, so a stop that spells one must match the token itself.
        stop_tokens = {self._control_ids[text] for text in stops if text in self._control_ids}
        self.check_tokens(asked := options.get("stop_token_ids") or (), "stop_token_ids")
        stop_tokens.update(asked)
        if not options.get("ignore_eos"):
            stop_tokens |= self.end_tokens
        seed = self._defaults.get("seed") if options.get("seed") is None else options["seed"]
        last = options.get("repeat_last_n")
        own = (options.get("frequency_penalty"), options.get("presence_penalty"))
        # The model's window belongs to the model's penalties, and must not change a caller's.
        if last is None and not any(own) and options.get("repetition_penalty") in (None, 1):
            last = self._defaults.get("repeat_last_n")
        return SamplingParams(
            **values,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            repeat_last_n=last,
            rules=self._rules_for(options, bool(is_constrained), min_tokens),
            logit_bias=logit_bias,
            seed=secrets.randbits(64) if seed is None else seed,
            stop=stops,
            stop_tokens=frozenset(token for token in stop_tokens if token < self._vocabulary_size),
            top_logprobs=top_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
        )

    def _rules_for(
        self, options: CommonOptions, is_constrained: bool, min_tokens: int
    ) -> TokenRules | None:
        rules = self._rules
        if is_constrained:  # A grammar needs repetition, and decides where the reply ends.
            rules = TokenRules(sequence_bias=rules.sequence_bias)
        if options.get("min_tokens") is not None:
            rules = replace(rules, min_length=0, min_new_tokens=0)
        if min_tokens or options.get("ignore_eos"):
            rules = replace(rules, forced_eos_tokens=())
        if rules == TokenRules():
            return None
        return replace(rules, end_tokens=tuple(self.end_tokens))

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary_size:
                raise BadRequestError(
                    f"{param}: the token id {token} is outside the model's vocabulary, "
                    f"0 to {self._vocabulary_size - 1}.",
                    param,
                )


def read_defaults(config: Mapping[str, Any], origin: str) -> CommonOptions:
    if config.get("num_beams") not in (None, 1):
        logger.warning("%s sets num_beams, which is not applied.", origin)
    renamed = {
        "max_tokens": config.get("max_new_tokens"),
        "stop": config.get("stop_strings"),
        "repeat_last_n": config.get("repeat_last_n"),
    }
    try:
        defaults = parse(CommonOptions, _model_values(config) | renamed)
    except BadRequestError as error:
        raise ModelLoadError(f"{origin}: {error}") from None
    if not isinstance(samples := config.get("do_sample"), bool | None):
        raise ModelLoadError(f"{origin}: do_sample must be true or false, not {samples!r}.")
    if samples is False:
        defaults["temperature"] = 0.0
    return defaults


def _spell_stops(stops: Iterable[int | list[int]], tokenizer: Tokenizer) -> list[str]:
    texts = []
    for stop in stops:
        tokens = stop if isinstance(stop, list) else [stop]
        if not tokens or not all(map(tokenizer.has, tokens)):
            raise ConfigError(f"stop_token_ids: {stop} is not in the model's vocabulary.")
        texts.append(tokenizer.decode(tokens, skip_special_tokens=False))
    return texts


def _model_values(values: Mapping[str, Any]) -> dict[str, Any]:
    names = ModelDefaults.__annotations__
    return {name: values[name] for name in names if values.get(name) is not None}
