"""Guesses that a text goes on as it did before, in this request or in its caller's earlier ones."""

from collections.abc import Sequence as Items
from operator import itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.engine.speculation.suffix_index import LONGEST_MATCH, Match, SuffixIndex
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_budget import EXTRA_OUT_ROWS
from tokenmill.scheduler.step_plan import Work

# A long prompt is indexed over several steps, so that no stream pauses for it.
_INDEXED_A_STEP = 1024
# In a larger batch, a reply is indexed only when it fills a page, or is about to be searched.
_FEW_SEQUENCES = 16
_LATEST_TOKENS = PAGE_TOKENS + 1 + EXTRA_OUT_ROWS
# After a match of _ANCHORING_LENGTH, a text that departs from its source is likely to come back to
# it, as where only a name has changed. For _LONGEST_DETOUR tokens, the source is searched as far as
# the text has moved on, plus _DETOUR_SLACK. A match there counts as _RETURN_BONUS tokens longer.
_ANCHORING_LENGTH = 6
_LONGEST_DETOUR, _DETOUR_SLACK = 24, 4
_RETURN_BONUS = 3


class _Anchor(NamedTuple):
    """A sequence's latest long match, and the position at which it was found."""

    entry: int
    position: int


class LookupDrafter(Drafter):
    """A node's children are the different tokens that followed the matches of its path."""

    def __init__(self, capacity: int) -> None:
        """It remembers the latest `capacity` tokens."""
        self._index = SuffixIndex(capacity)
        self._anchors: WeakKeyDictionary[Sequence, _Anchor] = WeakKeyDictionary()
        self._matches: WeakKeyDictionary[DraftNode, list[Match]] = WeakKeyDictionary()

    def guess(self, nodes: Items[DraftNode], width: int) -> list[list[Guess]]:
        return [_votes(self._matches_of(node))[:width] for node in nodes]

    def follow(self, works: Items[Work]) -> None:
        spare = _INDEXED_A_STEP
        for work in works:
            sequence = work.sequence
            has_new_page = len(sequence.tokens) // PAGE_TOKENS != (work.start + 1) // PAGE_TOKENS
            if has_new_page or sequence.finished or len(works) <= _FEW_SEQUENCES:
                # Each sequence keeps up with its own reply, whatever the others' prompts take.
                spare -= self._index.add(sequence, max(spare, _LATEST_TOKENS))

    def reset(self) -> None:
        self._index.clear()

    def _matches_of(self, node: DraftNode) -> list[Match]:
        matches = []
        if node.parent is None:
            self._index.add(node.sequence, _LATEST_TOKENS)
        else:
            matches = self._index.advance(self._matches[node.parent], node.token)
        if not matches:
            text = node.sequence.tokens[-LONGEST_MATCH:] + node.guessed_tokens()
            matches = self._index.search(node.sequence, text[-LONGEST_MATCH:])
        if node.parent is None:
            matches = self._with_returns(node, matches)
        self._matches[node] = matches
        return matches

    def _with_returns(self, root: DraftNode, matches: list[Match]) -> list[Match]:
        """Without a long match, add the places where the last one's source may be taken up."""
        anchor = self._anchors.get(root.sequence)
        is_lost = all(match.length < _ANCHORING_LENGTH for match in matches)
        if is_lost and anchor and (detour := root.position - anchor.position) <= _LONGEST_DETOUR:
            nearby = self._index.search_after(root.sequence, anchor.entry, detour + _DETOUR_SLACK)
            returns = [match._replace(length=match.length + _RETURN_BONUS) for match in nearby]
            matches = list({match.entry: match for match in matches + returns}.values())
        best = max(matches, key=lambda match: match.length, default=None)
        if best is not None and best.length >= _ANCHORING_LENGTH:
            self._anchors[root.sequence] = _Anchor(best.entry, root.position)
        return matches


def _votes(matches: list[Match]) -> list[Guess]:
    """The tokens that followed, the likeliest first. A longer match has more say."""
    if not matches:
        return []
    weights: dict[int, int] = {}
    longest: dict[int, int] = {}
    for token, length, _ in matches:
        weights[token] = weights.get(token, 0) + length**2
        longest[token] = max(length, longest.get(token, 0))
    total = sum(weights.values())
    return [
        Guess(token, weight / total * (1 - 1.5 / longest[token]))
        for token, weight in sorted(weights.items(), key=itemgetter(1), reverse=True)
    ]
