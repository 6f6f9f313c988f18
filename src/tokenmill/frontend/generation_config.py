"""Reads a model's generation config: the defaults of options, and rules about tokens."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, cast

from pydantic import Field
from typing_extensions import TypedDict

from tokenmill.contracts.errors import BadRequestError, ModelLoadError
from tokenmill.contracts.options import BeamOptions, Count, GenerationOptions, SamplingOptions
from tokenmill.contracts.token_rules import TokenRules
from tokenmill.frontend.validation import Options, validate

logger = logging.getLogger(__name__)

_Tokens = Annotated[list[Count], Field(min_length=1)]

# Each with the value that switches it off. transformers applies the filters only when it samples.
_MISSING_FILTERS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_MISSING_WHEN_GREEDY = {"penalty_alpha": 0}
_MISSING_METHODS = {
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "dola_layers": None,
    "watermarking_config": None,
    "force_words_ids": None,
    "token_healing": False,
}
# transformers' own default, which older versions wrote into every config.
_UNSET_MAX_LENGTH = 20


class _Settings(TypedDict, total=False):
    sequence_bias: list[tuple[_Tokens, Annotated[float, Field(le=1e6)]]]
    bad_words_ids: list[_Tokens]
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    no_repeat_ngram_size: Count
    encoder_no_repeat_ngram_size: Count
    encoder_repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)]
    max_length: Count
    min_length: Count
    min_new_tokens: Count
    forced_bos_token_id: Count
    forced_eos_token_id: Count | list[Count]


def sampling_options_in(values: Mapping[str, Any]) -> SamplingOptions:
    """The fields of `SamplingOptions` that `values` sets."""
    return cast(SamplingOptions, _fields_of(SamplingOptions, values))


def read_defaults(config: Mapping[str, Any], origin: str) -> GenerationOptions:
    renamed = {
        "max_tokens": config.get("max_new_tokens"),
        "stop": config.get("stop_strings"),
        "repeat_last_n": config.get("repeat_last_n"),
    }
    defaults = _validated(GenerationOptions, {**sampling_options_in(config), **renamed}, origin)
    if not isinstance(samples := config.get("do_sample"), bool | None):
        raise ModelLoadError(f"{origin}: do_sample must be true or false, not {samples!r}.")
    if samples is False:
        defaults["temperature"] = 0.0
    return defaults


def read_beam_defaults(config: Mapping[str, Any], origin: str, has_source: bool) -> BeamOptions:
    """A chat should stream, so only an encoder-decoder searches without being asked."""
    given = _fields_of(BeamOptions, config)
    if given.get("num_beams", 1) != 1 and (config.get("do_sample") or not has_source):
        logger.warning("%s sets num_beams, which applies only if a request sets it too.", origin)
        del given["num_beams"]
    return _validated(BeamOptions, given, origin)


def read_rules(
    config: Mapping[str, Any], origin: str, end_tokens: Collection[int], vocabulary_size: int
) -> TokenRules:
    """The config's rules about tokens, without those for ids beyond the vocabulary."""
    settings = _settings(config, origin)

    def known(tokens: list[int] | int) -> tuple[int, ...]:
        listed = tokens if isinstance(tokens, list) else [tokens]
        return tuple(token for token in listed if 0 <= token < vocabulary_size)

    biases = {tuple(tokens): bias for tokens, bias in settings.get("sequence_bias", [])}
    for tokens in settings.get("bad_words_ids", []):
        if len(tokens) > 1 or tokens[0] not in end_tokens:
            biases[tuple(tokens)] = -math.inf
    biases |= {(token,): -math.inf for token in settings.get("suppress_tokens", [])}
    return TokenRules(
        sequence_bias={tokens: bias for tokens, bias in biases.items() if known(tokens[-1])},
        begin_suppress_tokens=known(settings.get("begin_suppress_tokens", [])),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
        encoder_no_repeat_ngram_size=settings.get("encoder_no_repeat_ngram_size", 0),
        encoder_repetition_penalty=settings.get("encoder_repetition_penalty", 1.0),
        min_length=0 if "min_new_tokens" in settings else settings.get("min_length", 0),
        min_new_tokens=settings.get("min_new_tokens", 0),
        forced_bos_tokens=known(settings.get("forced_bos_token_id", [])),
        forced_eos_tokens=known(settings.get("forced_eos_token_id", [])),
    )


def read_max_length(config: Mapping[str, Any], origin: str) -> int | None:
    length = _settings(config, origin).get("max_length")
    return None if length == _UNSET_MAX_LENGTH else length


def missing_settings(config: Mapping[str, Any]) -> list[str]:
    """The config's settings that would change the text, and that the engine cannot apply."""
    missing = _MISSING_METHODS | (
        _MISSING_FILTERS if config.get("do_sample") else _MISSING_WHEN_GREEDY
    )
    return [name for name, off in missing.items() if config.get(name) and config[name] != off]


def _settings(config: Mapping[str, Any], origin: str) -> _Settings:
    return _validated(_Settings, _fields_of(_Settings, config), origin)


def _fields_of(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in kind.__annotations__ if values.get(name) is not None}


def _validated(kind: type[Options], values: Mapping[str, Any], origin: str) -> Options:
    try:
        return validate(kind, values)
    except BadRequestError as error:
        raise ModelLoadError(f"{origin}: {error}") from None
