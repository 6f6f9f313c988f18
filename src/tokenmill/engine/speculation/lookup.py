"""Prompt lookup decoding: guesses that a text goes on as it did after the same n-gram before."""

from collections.abc import Iterator
from collections.abc import Sequence as Items
from itertools import chain, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenmill.contracts.batch import Batch
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.sequence import Sequence

_GRAM_SIZES = (8, 4, 2)
_LONGEST_MATCH = 32
# Several matches often go on alike, so a tree looks at more of them than it is wide.
_MATCHES_A_TREE = 32
# The index of a long prompt is built over several steps, so that no stream pauses for it.
_INDEXED_A_STEP = 4096


class _Match(NamedTuple):
    source: int
    """Where the tokens that followed the match begin."""
    length: int


class _Index:
    """Where each n-gram of one sequence ends."""

    def __init__(self) -> None:
        self._latest_ends: dict[int, int] = {}
        # For each size, from the end of an n-gram to the end of its occurrence before, or 0.
        self._earlier_ends: dict[int, list[int]] = {size: [0] * size for size in _GRAM_SIZES}
        self._indexed = 0

    def matches(self, tokens: list[int], count: int) -> list[_Match]:
        """Earlier matches of the end of `tokens`: longer n-grams first, and the latest first."""
        self._extend(tokens, min(len(tokens) - 1, self._indexed + _INDEXED_A_STEP))
        ends = chain.from_iterable(self._ends_of(tokens, size) for size in _GRAM_SIZES)
        sources = dict.fromkeys(islice(ends, count))
        matches = (_Match(source, _matching_length(tokens, source)) for source in sources)
        return [match for match in matches if match.length]

    def _ends_of(self, tokens: list[int], size: int) -> Iterator[int]:
        end = self._latest_ends.get(hash(tuple(tokens[-size:])), 0)
        while end:
            yield end
            end = self._earlier_ends[size][end]

    def _extend(self, tokens: list[int], length: int) -> None:
        for size, earlier_ends in self._earlier_ends.items():
            for end in range(len(earlier_ends), length + 1):
                key = hash(tuple(tokens[end - size : end]))
                earlier_ends.append(self._latest_ends.get(key, 0))
                self._latest_ends[key] = end
        self._indexed = length


def _matching_length(tokens: list[int], source: int) -> int:
    length = 0
    while (
        length < min(source, _LONGEST_MATCH) and tokens[source - 1 - length] == tokens[-1 - length]
    ):
        length += 1
    return length


class LookupDrafter:
    """A node's children are the different tokens that followed the matches of its path."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()
        self._matches: WeakKeyDictionary[DraftNode, list[_Match]] = WeakKeyDictionary()

    def guess(self, nodes: Items[DraftNode], width: int) -> list[list[Guess]]:
        return [self._continue(node, width) for node in nodes]

    def observe(self, batch: Batch) -> None:
        """Lookup needs nothing but the tokens."""

    def _continue(self, node: DraftNode, width: int) -> list[Guess]:
        tokens, guessed = node.sequence.tokens, node.guessed_tokens()

        def token_at(place: int) -> int:
            return tokens[place] if place < len(tokens) else guessed[place - len(tokens)]

        if node.parent is None:
            if node.sequence not in self._indexes:
                self._indexes[node.sequence] = _Index()
            count = 1 if width == 1 else _MATCHES_A_TREE
            matches = self._indexes[node.sequence].matches(tokens, count)
        else:
            matches = [
                _Match(source + 1, length + 1)
                for source, length in self._matches[node.parent]
                if token_at(source) == node.token
            ]
        self._matches[node] = matches
        guesses: dict[int, Guess] = {}
        for source, length in matches:
            if (token := token_at(source)) >= 0:
                guesses.setdefault(token, Guess(token, max(0, 1 - 1.5 / length)))
        return list(guesses.values())[:width]
