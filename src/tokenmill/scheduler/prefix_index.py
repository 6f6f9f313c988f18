"""Finds the pages that already hold the start of a sequence."""

import hashlib
import struct
from collections.abc import Sequence
from operator import itemgetter

Tokens = tuple[int, ...]


def root_key(*fields: str) -> bytes:
    """Each field is hashed alone, so that no two lists of them give the same key."""
    digests = (hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in fields)
    return hashlib.sha256(b"".join(digests)).digest()


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + struct.pack(f"<{len(tokens)}q", *tokens)).digest()


class PrefixIndex:
    def __init__(self) -> None:
        self._contents: dict[int, tuple[bytes, Tokens]] = {}
        # Grouped by first token too, so that a partial match looks at few siblings.
        self._children: dict[tuple[bytes, int], dict[Tokens, int]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._contents

    def publish(self, page: int, parent: bytes, tokens: Tokens) -> int | None:
        """Record what a page holds so far. Returns the page with equal content that it replaces."""
        self.forget(page)
        siblings = self._children.setdefault((parent, tokens[0]), {})
        replaced = siblings.get(tokens)
        if replaced is not None:
            del self._contents[replaced]
        siblings[tokens] = page
        self._contents[page] = (parent, tokens)
        return replaced

    def forget(self, page: int) -> None:
        if page not in self._contents:
            return
        parent, tokens = self._contents.pop(page)
        siblings = self._children[parent, tokens[0]]
        del siblings[tokens]
        if not siblings:
            del self._children[parent, tokens[0]]

    def longest_common(self, parent: bytes, wanted: Tokens) -> tuple[int, int]:
        """The page that starts with the most of these tokens, and their number, which may be 0."""
        siblings = self._children.get((parent, wanted[0]), {})
        if wanted in siblings:
            return siblings[wanted], len(wanted)
        lengths = ((page, common_length(held, wanted)) for held, page in siblings.items())
        return max(lengths, key=itemgetter(1), default=(0, 0))

    def longest_whole(self, parent: bytes, wanted: Tokens) -> tuple[int, int]:
        """The same, of the pages that hold nothing beyond those tokens."""
        siblings = self._children.get((parent, wanted[0]), {})
        lengths = (
            (page, len(held)) for held, page in siblings.items() if held == wanted[: len(held)]
        )
        return max(lengths, key=itemgetter(1), default=(0, 0))


def common_length(a: Tokens, b: Tokens) -> int:
    for index, (left, right) in enumerate(zip(a, b, strict=False)):
        if left != right:
            return index
    return min(len(a), len(b))
