"""Guesses that a text goes on as it did where it last ended in the same tokens."""

from collections.abc import Sequence as Items
from weakref import WeakKeyDictionary

from tokenmill.contracts.batch import Batch
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import Work

_GRAM_SIZES = (8, 4, 2)
_LONGEST_MATCH = 32
# The index of a long prompt is built over several steps, so that no stream pauses for it.
_INDEXED_A_STEP = 4096


class _Index:
    def __init__(self) -> None:
        self._ends: dict[int, int] = {}
        self._indexed = 0
        self.source = 0
        """Where the tokens that followed the match begin."""
        self.matched = 0

    def match(self, tokens: list[int]) -> None:
        self._extend(tokens, min(len(tokens) - 1, self._indexed + _INDEXED_A_STEP))
        ends = (self._ends.get(hash(tuple(tokens[-size:]))) for size in _GRAM_SIZES)
        self.source = next(filter(None, ends), 0)
        self.matched = 0
        while (
            self.matched < min(self.source, _LONGEST_MATCH)
            and tokens[self.source - 1 - self.matched] == tokens[-1 - self.matched]
        ):
            self.matched += 1

    def _extend(self, tokens: list[int], length: int) -> None:
        for size in _GRAM_SIZES:
            for end in range(max(size, self._indexed + 1), length + 1):
                self._ends[hash(tuple(tokens[end - size : end]))] = end
        self._indexed = length


class LookupDrafter:
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()

    def guess(self, works: Items[Work]) -> list[Guess | None]:
        return [self._continue(work.sequence, work.draft) for work in works]

    def observe(self, batch: Batch) -> None:
        """The tokens are all that it needs."""

    def _continue(self, sequence: Sequence, draft: list[int]) -> Guess | None:
        if (index := self._indexes.get(sequence)) is None:
            index = self._indexes[sequence] = _Index()
        tokens = sequence.tokens
        if not draft:
            index.match(tokens)
        if index.matched == 0:
            return None
        place = index.source + len(draft)
        token = tokens[place] if place < len(tokens) else draft[place - len(tokens)]
        length = index.matched + len(draft)
        return Guess(token, max(0, 1 - 1.5 / length)) if token >= 0 else None
