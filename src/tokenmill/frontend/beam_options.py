"""Decides whether a request runs as a beam search."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.request import BeamParams, SamplingParams
from tokenmill.frontend.request import Completions, Request


def beam_params(
    request: Request,
    sampling: SamplingParams,
    defaults: Mapping[str, Any],
    has_grammar: bool,
    vocabulary_size: int,
) -> BeamParams | None:
    """Options that rule out beam search switch off a model's default search.

    If the request itself sets `num_beams`, such options are an error.
    """
    asked = {name: value for name, value in request.options.items() if value is not None}
    options: dict[str, Any] = {**defaults, **asked}
    width = options.get("num_beams", 1)
    temperature = (asked if "num_beams" in asked else options).get("temperature")
    obstacle = _obstacle(sampling, bool(temperature), has_grammar, request.n > width)
    if width > 1 and obstacle is None:
        if sampling.max_tokens == 0:
            return None
        # The model's own width is the server's choice, and must not make it refuse a batch.
        prompts = len(request.input.prompts) if isinstance(request.input, Completions) else 1
        if "num_beams" in asked and prompts * width > limits.MAX_SEQUENCES:
            problem = f" times the number of prompts may be at most {limits.MAX_SEQUENCES}."
            raise BadRequestError.at("num_beams", problem)
        penalty, early = options.get("length_penalty", 1.0), options.get("early_stopping", False)
        return BeamParams(width, penalty, early, vocabulary_size)
    if width > 1 and "num_beams" in asked:
        raise BadRequestError.at("num_beams", f" cannot be used with {obstacle}.")
    if asked.get("length_penalty", 1) != 1:
        raise BadRequestError.at(
            "length_penalty", " needs a beam search: give ", ("num_beams",), "."
        )
    return None


def _obstacle(
    sampling: SamplingParams, samples: bool, has_grammar: bool, has_more_choices: bool
) -> str | None:
    obstacles = {
        "a temperature above 0": samples,
        "more choices than beams": has_more_choices,
        "tools or a format": has_grammar,
        "a thinking budget": sampling.thinking_budget is not None,
        "logit_bias": bool(sampling.logit_bias),
        "allowed_token_ids": sampling.allowed_tokens is not None,
        "log probabilities of the prompt": sampling.prompt_top_logprobs is not None,
        "a penalty or bias that favours tokens": _favours_tokens(sampling),
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def _favours_tokens(sampling: SamplingParams) -> bool:
    """A search sees only the likeliest tokens, and would miss one that a bias lifts among them."""
    options, rules = sampling.options, sampling.rules
    gains = [
        -(options.get("frequency_penalty") or 0),
        -(options.get("presence_penalty") or 0),
        1 - (options.get("repetition_penalty") or 1),
    ]
    if rules is not None:
        gains += [rules.encoder_repetition_penalty - 1, *rules.sequence_bias.values()]
    return max(gains) > 0
