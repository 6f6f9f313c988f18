"""An index of the latest prompts and replies by their n-grams (SuffixDecoding, arXiv:2411.04975).

In place of the paper's suffix tree it has a ring of tokens and hash chains. So its memory is fixed,
the oldest text goes first, and neither adding a token nor a search depends on how much it holds.
"""

import hashlib
import secrets
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.scheduler.sequence import Sequence

LONGEST_MATCH = 32
_GRAM_SIZES = (12, 4, 2)
_MATCHES_A_SIZE = 8
# An upper bound on an entry of `_page_ends`, with its key.
_BYTES_A_PAGE = 320


def index_bytes(capacity: int) -> int:
    """The most memory that an index of so many tokens takes."""
    arrays = 8 + 3 * 4 + 2 * 4 * len(_GRAM_SIZES)
    return capacity * (arrays + _BYTES_A_PAGE // PAGE_TOKENS)


class Match(NamedTuple):
    """An earlier occurrence of the last `length` tokens, which `token` followed."""

    token: int
    length: int
    entry: int
    """Where the index holds `token`."""


@dataclass
class _Cursor:
    """How much of a sequence is indexed."""

    owner: int
    length: int = 0
    serial: int = 0
    """How many tokens the index had been given up to the last of those, or 0."""


class SuffixIndex:
    """A sequence matches only text under its own cache root, as in the prefix cache.

    Each token has an entry, which is linked to its neighbours in the text. Entry 0 stands for none.
    Links to overwritten entries stay, so a search checks the owner of each entry that it reaches.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        def entries(dtype: type[np.integer] = np.int32) -> memoryview:
            return np.zeros(self.capacity + 1, dtype).data

        self._owners = entries(np.int64)
        self._tokens, self._before, self._after = entries(), entries(), entries()
        # For each size: the latest entry by the hash of the n-gram that it ends, and by each entry
        # the one before it with that hash.
        self._chains = [(size, entries(), entries()) for size in _GRAM_SIZES]
        self._added = 0
        # The serial of each whole page's last token, by the page's hash in the prefix cache.
        self._page_ends: OrderedDict[bytes, int] = OrderedDict()
        self._cursors: WeakKeyDictionary[Sequence, _Cursor] = WeakKeyDictionary()
        # Without it, a caller could aim at the chains of another, and see which are in use.
        self._secret = secrets.token_bytes(16)

    def add(self, sequence: Sequence, most_tokens: int) -> int:
        """Index up to so many more of a sequence's tokens, and return their number."""
        cursor, text = self._cursor(sequence), sequence.tokens
        start, stop = cursor.length, min(len(text), cursor.length + most_tokens)
        owner, capacity = cursor.owner, self.capacity
        last = self._entry(cursor.serial) if self._holds(cursor.serial) else 0
        for end in range(start + 1, stop + 1):
            self._added += 1
            entry = self._entry(self._added)
            self._owners[entry] = owner
            self._tokens[entry] = max(text[end - 1], -1)  # An image's placeholders match nothing.
            self._before[entry], self._after[entry] = last, 0
            self._after[last] = entry
            last = entry
            for size, latest, earlier in self._chains:
                slot = hash((owner, *text[max(0, end - size) : end])) % capacity
                earlier[entry], latest[slot] = latest[slot], entry
            if end % PAGE_TOKENS == 0:
                self._note_page(_key_of(sequence, end // PAGE_TOKENS))
            cursor.length, cursor.serial = end, self._added
        return stop - start

    def search(self, sequence: Sequence, suffix: list[int]) -> list[Match]:
        """Where the end of `suffix` has occurred: longer n-grams first, and the latest first."""
        owner = self._cursor(sequence).owner
        lengths: dict[int, int] = {}
        for size, latest, earlier in self._chains:
            entry = latest[hash((owner, *suffix[-size:])) % self.capacity]
            for _ in range(_MATCHES_A_SIZE):
                if not entry:
                    break
                if entry not in lengths:
                    lengths[entry] = self._matching_length(owner, entry, suffix)
                entry = earlier[entry]
        shortest = min(_GRAM_SIZES)
        return self._following([pair for pair in lengths.items() if pair[1] >= shortest])

    def advance(self, matches: list[Match], token: int) -> list[Match]:
        """Those of the matches that go on with `token`, each one token further."""
        return self._following([(m.entry, m.length + 1) for m in matches if m.token == token])

    def search_after(self, sequence: Sequence, entry: int, reach: int) -> list[Match]:
        """Where the sequence's last token occurs among `reach` tokens of the text from `entry`."""
        owner, ends = self._cursor(sequence).owner, []
        for _ in range(reach):
            if self._owners[entry] != owner:
                break
            if self._tokens[entry] == sequence.tokens[-1]:
                suffix = sequence.tokens[-LONGEST_MATCH:]
                ends.append((entry, self._matching_length(owner, entry, suffix)))
            entry = self._after[entry]
        return self._following(ends)

    def _following(self, ends: list[tuple[int, int]]) -> list[Match]:
        """From entries and their lengths. A successor is newer, so it is never overwritten yet."""
        successors = ((self._after[entry], length) for entry, length in ends)
        return [
            Match(self._tokens[entry], length, entry)
            for entry, length in successors
            if entry and self._tokens[entry] >= 0
        ]

    def _matching_length(self, owner: int, entry: int, suffix: list[int]) -> int:
        owners, tokens, before = self._owners, self._tokens, self._before
        for length, token in enumerate(reversed(suffix)):
            if owners[entry] != owner or tokens[entry] != token:
                return length
            entry = before[entry]
        return len(suffix)

    def _cursor(self, sequence: Sequence) -> _Cursor:
        """A new one starts after the pages that are indexed, such as a chat's earlier turns."""
        if (cursor := self._cursors.get(sequence)) is not None:
            return cursor
        digest = hashlib.blake2b(sequence.root, key=self._secret, digest_size=8).digest()
        cursor = self._cursors[sequence] = _Cursor(int.from_bytes(digest, "little", signed=True))
        for pages in range(1, len(sequence.tokens) // PAGE_TOKENS + 1):
            serial = self._page_ends.get(_key_of(sequence, pages), 0)
            # Text that is soon to be overwritten is added again.
            if not serial or self._added - serial > self.capacity * 3 // 4:
                break
            cursor.length, cursor.serial = pages * PAGE_TOKENS, serial
        return cursor

    def _note_page(self, key: bytes) -> None:
        self._page_ends[key] = self._added
        self._page_ends.move_to_end(key)
        if len(self._page_ends) > self.capacity // PAGE_TOKENS:
            self._page_ends.popitem(last=False)

    def _entry(self, serial: int) -> int:
        return 1 + serial % self.capacity

    def _holds(self, serial: int) -> bool:
        """Whether that token's entry outlasts the next one that is added."""
        return serial > max(0, self._added + 1 - self.capacity)


def _key_of(sequence: Sequence, pages: int) -> bytes:
    """The hash of a sequence's root and of its first pages."""
    return sequence.page_content(pages, 0)[0]
