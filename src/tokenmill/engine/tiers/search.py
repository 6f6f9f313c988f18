"""Finds the longest prefix that stored pages and those on the device make up together."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.ir.state import PAGE_TOKENS, StateGroup, pages_for
from tokenmill.scheduler.groups import passed_pages
from tokenmill.scheduler.prefix_index import Tokens

_LENGTHS_A_PROBE = 512


class Page(NamedTuple):
    """A page by its content, as the prefix index knows it."""

    group: int
    place: int
    """The page's index in its sequence's block table."""
    parent: bytes
    tokens: Tokens


def tail_groups(states: Items[StateGroup], length: int) -> list[int]:
    """The groups whose last page a snapshot at `length` needs, beside whole attention pages."""
    return [
        group
        for group, state in enumerate(states)
        if state.kind == "recurrent" or length % PAGE_TOKENS
    ]


def pages_to_resume(states: Items[StateGroup], length: int) -> list[tuple[int, int]]:
    """The group and place of each page that a sequence reads when it goes on from `length`."""
    passed = {
        group: passed_pages(state, length)
        for group, state in enumerate(states)
        if state.kind != "recurrent"
    }
    whole = [
        (group, place)
        for place in range(length // PAGE_TOKENS)
        for group in passed
        if place not in passed[group]
    ]
    tail = tail_groups(states, length) if length else []
    return whole + [(group, pages_for(length) - 1) for group in tail]


@dataclass(frozen=True)
class Search:
    """A lookup of one prompt in the tiers. It holds only copies, so it can run beside the steps."""

    states: Items[StateGroup]
    contents: Items[tuple[bytes, Tokens]]
    """The parent hash and the tokens of each page of the prompt that a cache may supply."""
    cached: int
    absent: Items[list[int]]
    """For each group, the places of the whole pages of attention that the device lacks."""

    @property
    def limit(self) -> int:
        return (len(self.contents) - 1) * PAGE_TOKENS + len(self.contents[-1][1])

    def on_device(self) -> list[Page]:
        """The whole pages of full attention that need no fetching, earliest first."""
        groups = [group for group, state in enumerate(self.states) if state.kind == "full"]
        absent = list(map(set, self.absent))
        places = range(self.limit // PAGE_TOKENS)
        return [Page(g, n, *self.contents[n]) for n in places for g in groups if n not in absent[g]]

    def pages(self, has: Callable[[list[Page]], list[bool]]) -> list[Page]:
        """The pages to fetch, earliest first."""
        missing = []
        for group, places in enumerate(self.absent):
            stored = has([Page(group, place, *self.contents[place]) for place in places])
            missing.append(
                [place for place, is_in in zip(places, stored, strict=True) if not is_in]
            )
        for length, tail in self._candidates(has):
            if not any(self._needed(g, places, length) for g, places in enumerate(missing)):
                needed = sorted(
                    (place, group)
                    for group, places in enumerate(self.absent)
                    for place in self._needed(group, places, length, first_only=False)
                )
                return [Page(group, place, *self.contents[place]) for place, group in needed] + tail
        return []

    def _needed(
        self, group: int, places: list[int], length: int, first_only: bool = True
    ) -> list[int]:
        """Those of the places that a sequence reads when it goes on from `length`."""
        passed, whole = passed_pages(self.states[group], length), length // PAGE_TOKENS
        needed = []
        for start, stop in ((0, passed.start), (passed.stop, whole)):
            first, end = bisect_left(places, start), bisect_left(places, stop)
            needed += places[first : min(end, first + 1) if first_only else end]
        return needed

    def _candidates(
        self, has: Callable[[list[Page]], list[bool]]
    ) -> Iterator[tuple[int, list[Page]]]:
        """Lengths, longest first, each with the stored pages that end there."""
        kinds = [state.kind for state in self.states]
        if "recurrent" not in kinds:
            for length in range(self.limit // PAGE_TOKENS * PAGE_TOKENS, self.cached, -PAGE_TOKENS):
                yield length, []
            return
        for longest in range(self.limit, self.cached, -_LENGTHS_A_PROBE):
            lengths = range(longest, max(self.cached, longest - _LENGTHS_A_PROBE), -1)
            snapshots = has([self._ending_at(kinds.index("recurrent"), n) for n in lengths])
            for length in (n for n, is_in in zip(lengths, snapshots, strict=True) if is_in):
                tail = [self._ending_at(g, length) for g in tail_groups(self.states, length)]
                if all(has(tail)):
                    yield length, tail

    def _ending_at(self, group: int, length: int) -> Page:
        place = pages_for(length) - 1
        parent, tokens = self.contents[place]
        return Page(group, place, parent, tokens[: length - place * PAGE_TOKENS])
