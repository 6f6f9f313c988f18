"""`logit_bias` as llama.cpp's and vLLM's servers take it."""

import math
import re
from collections import Counter, defaultdict

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json
from tokenmill.server.registry.jobs import Tokenize
from tokenmill.server.service import ServedModel
from tokenmill.system.offload import offload_if_large

_STRONGEST = 100
_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")
# Each is tokenized by a job of its own.
_MOST_TEXTS = 1024


async def read_logit_bias(fields: Json, model: ServedModel) -> None:
    """Rewrite the field as OpenAI's object of token ids.

    It may be a list of pairs. A text stands for each of its tokens, and false for the lowest bias.
    """
    pairs = _pairs(fields.get("logit_bias"))
    if pairs is None:
        return
    if sum(isinstance(target, str) for target, _ in pairs) > _MOST_TEXTS:
        raise BadRequestError.at("logit_bias", f" may have at most {_MOST_TEXTS} texts.")
    biases: dict[int, float] = defaultdict(int)
    for target, bias in pairs:
        if isinstance(target, str):
            tokenize = Tokenize(target, add_special_tokens=False)
            tokens = (await model.call(tokenize, lambda _: ("logit_bias",))).ids
        else:
            tokens = [target]
        for token, count in (await offload_if_large(len(tokens), _counted, tokens)).items():
            biases[token] += count * bias
    fields["logit_bias"] = {token: _clamped(bias) for token, bias in biases.items()}


def _counted(tokens: list[int]) -> Counter[int]:
    return Counter(token for token in tokens)  # A generator lets other threads run.


def _pairs(given: object) -> list[tuple[int | str, float]] | None:
    """None for a value that validation is left to refuse."""
    if not isinstance(given, dict | list) or len(given) > limits.MAX_LOGIT_BIASES:
        return None
    if isinstance(given, dict):
        return [
            (int(key) if _TOKEN_ID.fullmatch(key) else key, _bias(bias, key))
            for key, bias in given.items()
        ]
    pairs = []
    for index, pair in enumerate(given):
        if not isinstance(pair, list) or len(pair) != 2 or type(pair[0]) not in (int, str):
            problem = " must be a pair of a token id or a text, and its bias."
            raise BadRequestError.at(("logit_bias", index), problem)
        pairs.append((pair[0], _bias(pair[1], index)))
    return pairs


def _bias(given: object, place: int | str) -> float:
    if given is False:
        return -math.inf  # No other bias of the same token can lift it.
    if isinstance(given, bool) or not isinstance(given, int | float) or given != given:
        raise BadRequestError.at(("logit_bias", place), ": a bias must be a number, or false.")
    return _clamped(given)


def _clamped(bias: float) -> float:
    return max(-_STRONGEST, min(bias, _STRONGEST))
