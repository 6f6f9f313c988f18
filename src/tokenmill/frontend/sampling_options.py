"""Lays a request's sampling options over the model's defaults."""

import logging
import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Final

from tokenmill.contracts.constraint import Mask, mask_of
from tokenmill.contracts.errors import BadRequestError, ConfigError, FieldPath
from tokenmill.contracts.options import GenerationOptions
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.contracts.request import SamplingParams, ThinkingBudget
from tokenmill.contracts.token_rules import TokenRules
from tokenmill.frontend.generation_config import (
    missing_settings,
    read_beam_defaults,
    read_defaults,
    read_max_length,
    read_rules,
    sampling_options_in,
)
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.text.marker_patterns import marker_of
from tokenmill.text.tokenizer import Tokenizer, repair

logger = logging.getLogger(__name__)


class SamplingResolver:
    """A request's options go first, then the server's defaults, then the generation config."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        plan: ModelPlan,
        served: Mapping[str, Any],
        logits_width: int,
    ) -> None:
        """`logits_width` exceeds the plan's vocabulary where another adapter has added tokens."""
        self._logits_width = logits_width
        self._tokenizer = tokenizer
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
                "%s sets %s, which is not supported. Requests must therefore set a temperature, "
                "and then run without that setting.",
                origin,
                ", ".join(missing),
            )
        # An explicit temperature, here or in a request, overrides the config's unsupported method.
        self._missing = missing if served.get("temperature") is None else []
        # For a decoder alone, max_length includes the prompt, which is the context window's job.
        if plan.source is not None and (length := read_max_length(config, origin)):
            room = max(1, length - len(plan.source.start_tokens))
            own["max_tokens"] = own.get("max_tokens") or room
        given = {name: value for name, value in served.items() if value is not None}
        self._defaults: dict[str, Any] = {**own, **given}
        self.beam_defaults = {
            **read_beam_defaults(config, origin, plan.source is not None),
            **given,
        }
        """These leave out the model's own temperature, which must not switch beam search off."""
        if spelled := spell_stops(served.get("stop_token_ids") or [], tokenizer):
            self._defaults["stop"] = [*(self._defaults.get("stop") or ()), *spelled]

    def resolve(
        self,
        options: GenerationOptions,
        is_constrained: bool,
        top_logprobs: int | None,
        prompt_top_logprobs: int | None,
    ) -> SamplingParams:
        """With `is_constrained`, a grammar decides where the reply ends."""
        max_tokens = options.get("max_tokens")
        if self._missing and options.get("temperature") is None and max_tokens != 0:
            raise BadRequestError(
                f"The model's generation config sets {', '.join(self._missing)}, which is not "
                "supported. Give a temperature to generate without it.",
                "temperature",
            )
        values = sampling_options_in(self._defaults) | sampling_options_in(options)
        if not 0 < (values.get("top_k") or 0) < self._vocabulary_size:
            values["top_k"] = 0
        min_tokens = options.get("min_tokens") or 0
        if max_tokens is not None and min_tokens > max_tokens:
            problem = f" is {min_tokens}, which is more than "
            raise BadRequestError.at("min_tokens", problem, ("max_tokens",), f" ({max_tokens}).")
        if max_tokens is None and (default := self._defaults.get("max_tokens")):
            max_tokens = max(default, min_tokens)
        if options.get("min_tokens") is None and not is_constrained:
            min_tokens = self._defaults.get("min_tokens", 0)
        if max(top_logprobs or 0, prompt_top_logprobs or 0) > self._vocabulary_size:
            raise BadRequestError.at("logprobs", " asks for more tokens than the vocabulary has.")
        logit_bias = options.get("logit_bias") or {}
        self.check_tokens(logit_bias, ("logit_bias",))
        stop = self._defaults.get("stop") if options.get("stop") is None else options["stop"]
        end_strings = () if options.get("ignore_eos") else self._end_strings
        stops = tuple(map(repair, (*(stop or ()), *end_strings)))
        # A control token has no text, so a stop that spells one must match the token itself.
        stop_tokens = {self._control_ids[text] for text in stops if text in self._control_ids}
        self.check_tokens(asked := options.get("stop_token_ids") or (), ("stop_token_ids",))
        stop_tokens.update(asked)
        if not options.get("ignore_eos"):
            stop_tokens |= self.end_tokens
        seed = self._defaults.get("seed") if options.get("seed") is None else options["seed"]
        last = options.get("repeat_last_n")
        own = (options.get("frequency_penalty"), options.get("presence_penalty"))
        # The model's default `repeat_last_n` applies only if the request sets no penalty.
        if last is None and not any(own) and options.get("repetition_penalty") in (None, 1):
            last = self._defaults.get("repeat_last_n")
        return SamplingParams(
            options=values,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            repeat_last_n=last,
            rules=self._rules_for(options, is_constrained, min_tokens),
            logit_bias=logit_bias,
            seed=secrets.randbits(64) if seed is None else seed,
            stop=stops,
            stop_tokens=frozenset(token for token in stop_tokens if token < self._vocabulary_size),
            top_logprobs=top_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
            allowed_tokens=self._allowed_tokens(options, is_constrained),
        )

    def thinking_budget(
        self, options: GenerationOptions, form: ReplyForm, is_chat: bool
    ) -> ThinkingBudget | None:
        name: Final = "thinking_token_budget"
        if (tokens := options.get(name)) is None:
            tokens = self._defaults.get(name, -1)
        elif tokens >= 0 and not is_chat:
            raise BadRequestError.at(name, " applies only to chats, not to plain completions.")
        if tokens < 0 or form.thinking == "off":
            return None
        delimiter = tuple(self._tokenizer.encode(form.reasoning.close, add_special_tokens=False))
        self.check_tokens(delimiter, (name,))
        message = self._budget_message(options, form)
        return ThinkingBudget(tokens, delimiter, self._logits_width, message)

    def _budget_message(self, options: GenerationOptions, form: ReplyForm) -> tuple[int, ...]:
        name: Final = "reasoning_budget_message"
        if (text := options.get(name)) is None:
            text = self._defaults.get(name, "")
        for marker in (marker_of(form.reasoning.close), *self._control_ids):
            if marker in text:
                raise BadRequestError.at(name, f" must be plain text, but has {marker}.")
        tokens = tuple(self._tokenizer.encode(text, add_special_tokens=False))
        self.check_tokens(tokens, (name,))
        return tokens

    def _allowed_tokens(self, options: GenerationOptions, is_constrained: bool) -> Mask | None:
        if not (tokens := options.get("allowed_token_ids")):
            return None
        if is_constrained:
            problem = " cannot be used with tools or a format, whose grammar may need others."
            raise BadRequestError.at("allowed_token_ids", problem)
        self.check_tokens(tokens, ("allowed_token_ids",))
        return mask_of(tokens, self._logits_width)

    def _rules_for(
        self, options: GenerationOptions, is_constrained: bool, min_tokens: int
    ) -> TokenRules | None:
        rules = self._rules
        if is_constrained:  # A grammar needs repetition, and decides where the reply ends.
            rules = TokenRules(sequence_bias=rules.sequence_bias)
        if words := options.get("bad_words"):
            if is_constrained:
                problem = " cannot be used with tools or a format, whose grammar may need them."
                raise BadRequestError.at("bad_words", problem)
            rules = replace(rules, sequence_bias={**rules.sequence_bias, **self._bans(words)})
        if options.get("min_tokens") is not None:
            rules = replace(rules, min_length=0, min_new_tokens=0)
        if min_tokens or options.get("ignore_eos"):
            rules = replace(rules, forced_eos_tokens=())
        if rules == TokenRules():
            return None
        return replace(rules, end_tokens=tuple(self.end_tokens))

    def _bans(self, words: Iterable[str]) -> dict[tuple[int, ...], float]:
        """A word has other tokens after a space than at the start of a line."""
        texts = [space + word.lstrip(" ") for word in words for space in ("", " ")]
        sequences = list(filter(None, self._tokenizer.encode_all(texts)))
        self.check_tokens((tokens[-1] for tokens in sequences), ("bad_words",))
        return dict.fromkeys(map(tuple, sequences), -math.inf)

    def check_tokens(self, tokens: Iterable[int], path: FieldPath) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary_size:
                raise BadRequestError.at(
                    path,
                    f": the token id {token} is outside the model's vocabulary, "
                    f"0 to {self._vocabulary_size - 1}.",
                )


def spell_stops(stops: Iterable[int | list[int]], tokenizer: Tokenizer) -> list[str]:
    texts = []
    for stop in stops:
        tokens = stop if isinstance(stop, list) else [stop]
        if not tokens or not all(map(tokenizer.has, tokens)):
            raise ConfigError(f"stop_token_ids: {stop} is not in the model's vocabulary.")
        texts.append(tokenizer.decode(tokens, skip_special_tokens=False))
    return texts
