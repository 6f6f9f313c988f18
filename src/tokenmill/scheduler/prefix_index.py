"""Finds the pages that already hold the start of a sequence."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.contracts.batch import PAGE_TOKENS

Tokens = tuple[int, ...]


def root_key(*fields: str) -> bytes:
    """Each field is hashed alone, so that no two lists of them give the same key."""
    digests = (hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in fields)
    return hashlib.sha256(b"".join(digests)).digest()


def page_key(parent: bytes, tokens: Tokens) -> bytes:
    return hashlib.sha256(parent + struct.pack(f"<{len(tokens)}i", *tokens)).digest()


@dataclass
class Match:
    pages: list[int] = field(default_factory=list)
    """Whole pages, to be shared."""
    keys: list[bytes] = field(default_factory=list)
    partial_page: int | None = None
    """A page that starts with the next tokens, to be copied."""
    tokens: int = 0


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

    def match(self, root: bytes, tokens: Sequence[int], limit: int) -> Match:
        """The longest cached run of the first `limit` tokens."""
        match = Match()
        parent = root
        for start in range(0, limit, PAGE_TOKENS):
            wanted = tuple(tokens[start : min(start + PAGE_TOKENS, limit)])
            siblings = self._children.get((parent, wanted[0]), {})
            if len(wanted) < PAGE_TOKENS or wanted not in siblings:
                if siblings:
                    closest = max(siblings, key=lambda held: _common_length(held, wanted))
                    match.partial_page = siblings[closest]
                    match.tokens += _common_length(closest, wanted)
                break
            parent = page_key(parent, wanted)
            match.pages.append(siblings[wanted])
            match.keys.append(parent)
            match.tokens += PAGE_TOKENS
        return match


def _common_length(a: Tokens, b: Tokens) -> int:
    for index, (left, right) in enumerate(zip(a, b, strict=False)):
        if left != right:
            return index
    return min(len(a), len(b))
