"""A prompt and its continuation as the scheduler sees them, with the pages that they hold."""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.scheduler.prefix_index import Tokens, common_length, page_key

Pages: TypeAlias = "array[int]"
"""Page numbers as 32-bit integers, so that a batch takes them in one copy of memory."""

_VERSIONS = count()


def page_array(pages: Iterable[int] = ()) -> Pages:
    return array("i", pages)


@dataclass(slots=True)
class BlockTable:
    """A sequence's pages in one state group."""

    pages: Pages
    """Only `put` changes them."""
    freed: range = range(0)
    """The entries that a sliding window has passed. They now hold page 0."""
    published: int = 0
    """How many whole pages are in the prefix index."""
    scratch: list[int] = field(default_factory=list)
    """Further pages, for tokens that are scheduled and not confirmed.

    For attention they are the private pages of a draft's branches. For recurrent state, entry n
    gets the state after n + 1 such tokens.
    """
    is_recurrent: bool = False
    version: int = field(default_factory=_VERSIONS.__next__)
    """Changes with the pages. No other table ever has the same one."""

    def put(self, index: int, page: int) -> None:
        """Replace an entry, or add one at the end."""
        if index == len(self.pages):
            self.pages.append(page)
        else:
            self.pages[index] = page
        self.version = next(_VERSIONS)

    def held(self) -> list[int]:
        return [*self.pages[: self.freed.start], *self.pages[self.freed.stop :], *self.scratch]


@dataclass(eq=False)
class ScheduledRequest:
    """What the sequences of one request share. `RequestQueue` maintains the counts."""

    priority: int = 0
    """A lower number runs sooner."""
    arrival: int = 0
    """Its number in the order of arrival, from 1."""
    running: int = 0
    finished: int = 0
    urgent_passes: int = 0
    """How many more urgent requests have passed it."""


@dataclass(eq=False)
class Sequence:
    """The known tokens of one choice, and how many of them are computed."""

    tokens: list[int]
    """A negative token is the placeholder for a row of an encoder's output, and a digest of it."""
    root: bytes
    """The start of the hash chain. Sequences share pages only under the same root."""
    wants_logits_from: int
    """The first position whose logits are still needed. The cache cannot stand in from there."""
    leader: "Sequence | None" = None
    """A sequence with the same prompt. This one waits for its pages instead of computing them."""
    snapshot_lengths: tuple[int, ...] = ()
    """Rising lengths at which the prefix cache keeps recurrent state and sliding windows."""
    source_length: int = 0
    """How many of the first tokens are an encoder-decoder's source. A chunk ends there."""
    max_length: int = sys.maxsize
    """The most tokens that the sequence may come to have."""
    barrier: int | None = None
    """The tokens from here on wait for an encoder. Admission lowers it to what is cached."""
    transfer_id: str | None = None
    """Names the transfer that brought its pages from another worker, or that takes them to one."""
    request: ScheduledRequest = field(default_factory=ScheduledRequest)
    spans: tuple[range, ...] = ()
    """The rising runs of tokens that see each other, such as an image's. No chunk ends within one.

    A chunk may begin there, since the cached rows of a span have seen all of it.
    """

    computed: int = 0
    """The known tokens whose step was submitted. Drafts and chained rows count once confirmed."""
    block_tables: list[BlockTable] = field(default_factory=list)
    """One for each state group, while the sequence runs."""
    paged_length: int = 0
    """Its block tables have pages for at least so many tokens."""
    cached_tokens: int | None = None
    """How many tokens the cache supplied when the sequence was first admitted."""
    caught_up_once: bool = False
    """Whether its prompt has been computed to the end."""
    is_in_slices: bool = False
    """Whether its next span is left to the caller, as one of `StepPlan.long_spans`."""
    finished: bool = False
    page_keys: list[bytes] = field(default_factory=list)
    """The root, and then the hash of each whole page so far as it has been needed."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_ready(self) -> bool:
        return self.leader is None or self.leader.caught_up_once or self.leader.finished

    def span_at(self, position: int) -> range:
        """The span that has this token, or else the token alone."""
        index = bisect_right(self.spans, position, key=lambda span: span.start)
        if index and position in self.spans[index - 1]:
            return self.spans[index - 1]
        return range(position, position + 1)

    def replace_tokens(self, tokens: list[int]) -> None:
        del self.page_keys[common_length(self.tokens, tokens) // PAGE_TOKENS + 1 :]
        self.tokens, self.wants_logits_from = tokens, len(tokens) - 1

    def add_snapshot(self, length: int) -> None:
        self.snapshot_lengths = tuple(sorted({*self.snapshot_lengths, length}))

    def shares_pages(self, other: "Sequence", count: int) -> bool:
        """Whether both sequences begin with the same `count` whole pages."""
        if count * PAGE_TOKENS > min(len(self.tokens), len(other.tokens)):
            return False
        return self.page_content(count, 0)[0] == other.page_content(count, 0)[0]

    def page_content(self, index: int, limit: int) -> tuple[bytes, Tokens]:
        """The hash of all before page `index`, and those of its tokens that lie before `limit`."""
        keys = self.page_keys
        while len(keys) <= index:
            start = (len(keys) - 1) * PAGE_TOKENS
            keys.append(
                page_key(keys[-1], self.tokens[start : start + PAGE_TOKENS]) if keys else self.root
            )
        start = index * PAGE_TOKENS
        return keys[index], tuple(self.tokens[start : min(start + PAGE_TOKENS, limit)])
