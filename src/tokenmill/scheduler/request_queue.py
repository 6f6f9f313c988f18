"""The order in which waiting sequences are admitted.

The most urgent priority goes first. Within it, requests take turns, so that one with many choices
or prompts holds up no other, and then the shorter prompt goes first. Two kinds of aging bound how
often a request can be passed.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tokenmill.scheduler.sequence import ScheduledRequest, Sequence

MOST_PASSES = 8
"""After so many later requests of its priority, the oldest one is overdue and goes first."""
MOST_URGENT_PASSES = 32
"""A waiting request is promoted once this many more urgent requests have overtaken it.

They count only while nothing as low in priority runs. The promoted request takes their priority,
and that of any more urgent request that comes later.
"""
_SHORT_TOKENS = 64
_OVERDUE = -1


def size_class(tokens: int) -> int:
    """Prompts within the same doubling of length count as equal, and so keep their order."""
    return (tokens // _SHORT_TOKENS).bit_length()


class Place(NamedTuple):
    """A request's place in the queue. The lowest is the first."""

    priority: int
    running: int
    finished: int
    size: int
    arrival: int

    @property
    def is_overdue(self) -> bool:
        return self.finished == _OVERDUE


@dataclass
class _Entry:
    """A request that has waiting sequences."""

    request: ScheduledRequest
    sequences: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    place: Place | None = None
    sized: tuple[Sequence, int] | None = None
    """The sequence that was last measured, and its size class."""
    passes: int = 0


class RequestQueue:
    """Holds the waiting sequences, and counts each request's running and finished ones."""

    def __init__(self, uncached_tokens: Callable[[Sequence], int]) -> None:
        self._uncached_tokens = uncached_tokens
        self._sequences: dict[Sequence, None] = {}
        self._entries: dict[int, _Entry] = {}
        self._places: list[Place] = []
        # The priority and the arrival of each request that has no running sequence, sorted.
        self._stalled: list[tuple[int, int]] = []
        self._arrivals = count(1)
        self._promoted: dict[int, ScheduledRequest] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    def __iter__(self) -> Iterator[Sequence]:
        """Over a copy, so that any thread may call it."""
        return iter(list(self._sequences))

    @property
    def latest(self) -> Sequence | None:
        return next(reversed(self._sequences), None)

    def add(self, sequence: Sequence) -> None:
        sequence.request.arrival = sequence.request.arrival or next(self._arrivals)
        self._update(self._enter(sequence))
        for promoted in self._promoted.values():
            self._raise_priority(promoted, sequence.request.priority)

    def put_back(self, sequence: Sequence) -> None:
        """Take a pre-empted sequence, ahead of the others of its request."""
        sequence.request.running -= 1
        entry = self._enter(sequence)
        entry.sequences.move_to_end(sequence, last=False)
        self._update(entry)

    def finish(self, sequence: Sequence) -> None:
        """Count the end of a sequence, whether it waits or runs."""
        request = sequence.request
        request.finished += 1
        if sequence in self._sequences:
            self._leave(sequence)
        else:
            request.running -= 1
        if (entry := self._entries.get(request.arrival)) is not None:
            self._update(entry)
        elif not request.running:
            self._promoted.pop(request.arrival, None)

    def admit(self, sequence: Sequence, running: Iterable[Sequence]) -> None:
        """Take a sequence out, and age the requests that it has passed."""
        request = sequence.request
        entry = self._leave(sequence)
        request.running += 1
        entry.passes = 0
        self._update(entry)
        if request.running == 1:
            self._age_peer(request)
            self._age_less_urgent(request, running)

    def candidates(self, has_turn: Callable[[Place], bool]) -> Iterator[Sequence]:
        """The next sequence of each request that has a turn, in order.

        A longer prompt must have no turn if a shorter one has none, so those are not looked at.
        """
        index = 0
        while index < len(self._places):
            place = self._places[index]
            if has_turn(place):
                yield next(iter(self._entries[place.arrival].sequences))
                index += 1
            else:
                next_level = (place.priority, place.running, place.finished + 1)
                index = bisect_left(self._places, next_level)

    def _age_peer(self, passing: ScheduledRequest) -> None:
        index = bisect_left(self._stalled, (passing.priority, 0))
        if index < bisect_left(self._stalled, (passing.priority, passing.arrival)):
            oldest = self._entries[self._stalled[index][1]]
            oldest.passes += 1
            self._update(oldest)

    def _age_less_urgent(self, passing: ScheduledRequest, running: Iterable[Sequence]) -> None:
        less_urgent = self._stalled[bisect_left(self._stalled, (passing.priority + 1, 0)) :]
        if not less_urgent:
            return
        request = self._entries[min(arrival for _, arrival in less_urgent)].request
        if any(own.request.priority >= request.priority for own in running):
            return
        request.urgent_passes += request.arrival < passing.arrival
        if request.urgent_passes >= MOST_URGENT_PASSES:
            request.urgent_passes = 0
            self._promoted[request.arrival] = request
            self._raise_priority(request, min(passing.priority, self._places[0].priority))

    def _raise_priority(self, request: ScheduledRequest, priority: int) -> None:
        if priority < request.priority:
            request.priority = priority
            if (entry := self._entries.get(request.arrival)) is not None:
                self._update(entry)

    def _enter(self, sequence: Sequence) -> _Entry:
        request = sequence.request
        entry = self._entries.setdefault(request.arrival, _Entry(request))
        self._sequences[sequence] = entry.sequences[sequence] = None
        return entry

    def _leave(self, sequence: Sequence) -> _Entry:
        entry = self._entries[sequence.request.arrival]
        del self._sequences[sequence], entry.sequences[sequence]
        entry.sized = None if entry.sized and entry.sized[0] is sequence else entry.sized
        return entry

    def _update(self, entry: _Entry) -> None:
        """Move a request to the place that it now has."""
        if (old := entry.place) is not None:
            del self._places[bisect_left(self._places, old)]
            if not old.running:
                del self._stalled[bisect_left(self._stalled, (old.priority, old.arrival))]
        request = entry.request
        if not entry.sequences:
            del self._entries[request.arrival]
            return
        first = next(iter(entry.sequences))
        if entry.sized is None or entry.sized[0] is not first:
            entry.sized = first, size_class(self._uncached_tokens(first))
        finished = _OVERDUE if entry.passes >= MOST_PASSES else request.finished
        entry.place = Place(
            request.priority, request.running, finished, entry.sized[1], request.arrival
        )
        insort(self._places, entry.place)
        if not request.running:
            insort(self._stalled, (request.priority, request.arrival))
