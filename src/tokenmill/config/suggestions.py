"""Finds the name that a user probably meant."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_LEAST_SIMILARITY = 0.8
_LONGEST_NAME = 100


def nearest(wrong: str, names: Iterable[str]) -> str | None:
    """The name that `wrong` misspells, shortens or extends. None if no name is that close."""
    typed = _words(wrong[:_LONGEST_NAME])
    scores = {name: _similarity(typed, _words(name)) for name in names}
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best is not None and scores[best] >= _LEAST_SIMILARITY else None


def _words(name: str) -> list[str]:
    """Of snake case, kebab case and camel case alike."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _similarity(typed: list[str], known: list[str]) -> float:
    one, other = "".join(typed), "".join(known)
    ratio = SequenceMatcher(None, one, other).ratio()
    is_shortened = len(one) >= 4 and other.startswith(one)
    is_transposed = sorted(one) == sorted(other) and ratio >= 0.7
    return max(ratio, _LEAST_SIMILARITY) if is_shortened or is_transposed else ratio
