"""The prefix cache's index: pages by the hash of all earlier tokens, and their own tokens."""

import hashlib
import struct
from bisect import bisect_left, insort
from collections.abc import Sequence
from operator import itemgetter

Tokens = tuple[int, ...]


def root_key(*fields: str) -> bytes:
    """The start of a hash chain. Each field is hashed alone, so that no two lists collide."""
    digests = (hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in fields)
    return hashlib.sha256(b"".join(digests)).digest()


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + struct.pack(f"<{len(tokens)}q", *tokens)).digest()


class PrefixIndex:
    def __init__(self) -> None:
        self._contents: dict[int, tuple[bytes, Tokens]] = {}
        self._pages: dict[tuple[bytes, Tokens], int] = {}
        # Sorted, so that the best partial match is a neighbour. All chats may have one parent.
        self._children: dict[bytes, list[Tokens]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._contents

    def publish(self, page: int, parent: bytes, tokens: Tokens) -> int | None:
        """Record what a page holds so far. Returns the page with equal content that it replaces."""
        self.forget(page)
        content = parent, tokens
        if (replaced := self._pages.get(content)) is None:
            insort(self._children.setdefault(parent, []), tokens)
        else:
            del self._contents[replaced]
        self._pages[content], self._contents[page] = page, content
        return replaced

    def forget(self, page: int) -> None:
        if page not in self._contents:
            return
        parent, tokens = self._contents.pop(page)
        del self._pages[parent, tokens]
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, tokens)]
        if not siblings:
            del self._children[parent]

    def longest_common(self, parent: bytes, wanted: Tokens) -> tuple[int, int]:
        """The page that starts with the most of these tokens, and their number, which may be 0."""
        if (page := self._pages.get((parent, wanted))) is not None:
            return page, len(wanted)
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, wanted)
        lengths = (
            (self._pages[parent, held], common_length(held, wanted))
            for held in siblings[max(0, place - 1) : place + 1]
        )
        return max(lengths, key=itemgetter(1), default=(0, 0))

    def longest_whole(self, parent: bytes, wanted: Tokens) -> tuple[int, int]:
        """Like `longest_common`, among the pages that hold nothing beyond those tokens."""
        if parent in self._children:
            for length in range(len(wanted), 0, -1):
                if (page := self._pages.get((parent, wanted[:length]))) is not None:
                    return page, length
        return 0, 0


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    for index, (left, right) in enumerate(zip(a, b, strict=False)):
        if left != right:
            return index
    return min(len(a), len(b))
