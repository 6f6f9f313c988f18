"""Lays a request's sampling options over the model's defaults."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.api.options import CommonOptions, ModelDefaults, parse
from tokenmill.contracts.errors import BadRequestError, ModelLoadError
from tokenmill.contracts.request import SamplingParams
from tokenmill.text.tokenizer import repair


class SamplingResolver:
    def __init__(
        self, generation_config: Mapping[str, Any], end_tokens: Iterable[int], vocabulary_size: int
    ) -> None:
        self._vocabulary_size = vocabulary_size
        # An end token that the model cannot produce needs no watching.
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < vocabulary_size)
        try:
            self._defaults = dict(parse(ModelDefaults, _model_values(generation_config)))
        except BadRequestError as error:
            raise ModelLoadError(f"generation_config.json: {error}") from None
        if generation_config.get("do_sample") is False:
            self._defaults["temperature"] = 0.0

    def resolve(
        self,
        options: CommonOptions,
        max_tokens: int | None,
        top_logprobs: int | None,
        prompt_top_logprobs: int | None,
    ) -> SamplingParams:
        values: dict[str, Any] = self._defaults | _model_values(options)
        if not 0 < values.get("top_k", 0) < self._vocabulary_size:
            values["top_k"] = 0
        min_tokens = options.get("min_tokens") or 0
        if max_tokens is not None and min_tokens > max_tokens:
            raise BadRequestError(
                f"min_tokens is {min_tokens}, which is more than max_tokens ({max_tokens}).",
                "min_tokens",
            )
        if max(top_logprobs or 0, prompt_top_logprobs or 0) > self._vocabulary_size:
            raise BadRequestError("The vocabulary has fewer tokens than that.", "top_logprobs")
        logit_bias = options.get("logit_bias") or {}
        self.check_tokens(logit_bias, "logit_bias")
        stop = options.get("stop") or []
        seed = options.get("seed")
        return SamplingParams(
            **values,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            logit_bias=logit_bias,
            seed=secrets.randbits(64) if seed is None else seed,
            stop=tuple(map(repair, [stop] if isinstance(stop, str) else stop)),
            stop_tokens=frozenset() if options.get("ignore_eos") else self.end_tokens,
            top_logprobs=top_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
        )

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary_size:
                raise BadRequestError(
                    f"{param}: the token id {token} is outside the model's vocabulary, "
                    f"0 to {self._vocabulary_size - 1}.",
                    param,
                )


def _model_values(values: Mapping[str, Any]) -> dict[str, Any]:
    names = ModelDefaults.__annotations__
    return {name: values[name] for name in names if values.get(name) is not None}
