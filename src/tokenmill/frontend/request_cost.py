"""Bounds what a request costs as the product of its options, each of which has its own limit."""

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.request import EngineRequest


def check_token_total(tokens: int, field: str) -> None:
    """`tokens` counts every sequence or encoder input of a request, or of its first part."""
    if tokens > limits.MAX_REQUEST_TOKENS:
        raise BadRequestError.at(
            field,
            f" makes this request hold at least {tokens} tokens in all; the limit is "
            f"{limits.MAX_REQUEST_TOKENS}. Divide it into several requests.",
        )


def check_echoed(characters: int, field: str) -> None:
    if characters > limits.MAX_ECHOED_CHARACTERS:
        raise BadRequestError.at(
            field,
            f" would put {characters} characters into the reply; the limit is "
            f"{limits.MAX_ECHOED_CHARACTERS}. Divide it into several requests.",
        )


def check_logprobs(count: int, field: str) -> None:
    if count > limits.MAX_LOGPROBS:
        raise too_many_logprobs(count, field)


def too_many_logprobs(count: int, field: str) -> BadRequestError:
    return BadRequestError.at(
        field,
        f" would put at least {count} log probabilities into the reply; the limit is "
        f"{limits.MAX_LOGPROBS}. Ask for fewer choices, tokens or alternatives.",
    )


def least_logprobs(request: EngineRequest, window: int) -> int:
    """A lower bound on the number of log probabilities in the reply, with alternatives."""
    sampling = request.sampling
    if sampling.top_logprobs is None:
        return 0
    most = window if sampling.max_tokens is None else sampling.max_tokens
    may_end = sampling.stop or sampling.stop_tokens or request.form.grammar
    least = min(sampling.min_tokens, most) if may_end else most
    rooms = (window + prompt.source_length - len(prompt.tokens) for prompt in request.prompts)
    return sum(min(least, room) for room in rooms) * request.n * (1 + sampling.top_logprobs)
