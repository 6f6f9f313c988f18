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
from tokenmill.native import _native
from tokenmill.scheduler.sequence import Sequence

LONGEST_MATCH = 32
# These two follow native/runtime/suffix_ring.h.
_LONGEST_GRAM, _LINKS_AN_ENTRY = 12, 9
# An upper bound on an entry of `_page_ends`, with its key.
_BYTES_A_PAGE = 320


def index_bytes(capacity: int) -> int:
    """The most memory that an index of so many tokens takes."""
    arrays = 8 + 4 * _LINKS_AN_ENTRY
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
    """A sequence matches only text under its own cache root, as in the prefix cache."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        entries = self.capacity + 1
        owners, links = np.zeros(entries, np.int64), np.zeros(_LINKS_AN_ENTRY * entries, np.int32)
        self._ring = _native.SuffixRing(owners, links)
        self._added = 0
        # The serial of each whole page's last token, by the page's hash in the prefix cache.
        self._page_ends: OrderedDict[bytes, int] = OrderedDict()
        self._cursors: WeakKeyDictionary[Sequence, _Cursor] = WeakKeyDictionary()
        # Keys the owners' hashes, so that a caller cannot collide with another's chains on purpose.
        self._secret = secrets.token_bytes(16)

    def add(self, sequence: Sequence, most_tokens: int) -> int:
        """Index up to so many more of a sequence's tokens, and return their number."""
        cursor, text = self._cursor(sequence), sequence.tokens
        start, stop = cursor.length, min(len(text), cursor.length + most_tokens)
        if start == stop:
            return 0
        first = min(start, _LONGEST_GRAM - 1)
        self._added = self._ring.add(cursor.owner, cursor.serial, text[start - first : stop], first)
        cursor.length, cursor.serial = stop, self._added
        for pages in range(start // PAGE_TOKENS + 1, stop // PAGE_TOKENS + 1):
            self._note_page(_key_of(sequence, pages), self._added - (stop - pages * PAGE_TOKENS))
        return stop - start

    def search(self, sequence: Sequence, suffix: list[int]) -> list[Match]:
        """Where the end of `suffix` has occurred: longer n-grams first, and the latest first."""
        return list(map(Match._make, self._ring.search(self._cursor(sequence).owner, suffix)))

    def advance(self, matches: list[Match], token: int) -> list[Match]:
        """Those of the matches that go on with `token`, each one token further."""
        ends = [(match.entry, match.length + 1) for match in matches if match.token == token]
        return list(map(Match._make, self._ring.following(ends)))

    def search_after(self, sequence: Sequence, entry: int, reach: int) -> list[Match]:
        """Where the sequence's last token occurs among `reach` tokens of the text from `entry`."""
        owner, suffix = self._cursor(sequence).owner, sequence.tokens[-LONGEST_MATCH:]
        return list(map(Match._make, self._ring.search_after(owner, entry, reach, suffix)))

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

    def _note_page(self, key: bytes, serial: int) -> None:
        self._page_ends[key] = serial
        self._page_ends.move_to_end(key)
        if len(self._page_ends) > self.capacity // PAGE_TOKENS:
            self._page_ends.popitem(last=False)


def _key_of(sequence: Sequence, pages: int) -> bytes:
    """The hash of a sequence's root and of its first pages."""
    keys = sequence.page_keys
    return keys[pages] if pages < len(keys) else sequence.page_content(pages, 0)[0]
