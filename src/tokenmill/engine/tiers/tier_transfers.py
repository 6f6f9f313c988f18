"""Moves pages between the device and the tiers. Only the copying is done on the step loop.

Fetched pages enter the pool as idle ones, where admission finds them like any cached prefix.
"""

import threading

from tokenmill.engine.tiers.device_pages import DevicePages
from tokenmill.engine.tiers.fetch import Fetch
from tokenmill.engine.tiers.hierarchy import CacheHierarchy
from tokenmill.engine.tiers.search import Page, Search, tail_groups
from tokenmill.ir.state import PAGE_TOKENS, pages_for
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan


class TierTransfers:
    def __init__(
        self, device: DevicePages, hierarchy: CacheHierarchy, page_arrived: threading.Event
    ) -> None:
        """`page_arrived` is set whenever a page arrives."""
        self._device = device
        states = self._states = device.states
        self._attention = [g for g, state in enumerate(states) if state.kind != "recurrent"]
        self._takes_snapshots = len(self._attention) < len(states)
        self._hierarchy = hierarchy
        self._fetches: dict[Sequence, Fetch] = {}
        self._page_arrived = page_arrived

    @property
    def is_fetching(self) -> bool:
        return bool(self._fetches)

    def delays(self, scheduler: Scheduler, sequence: Sequence, cached: int) -> bool:
        """Whether a sequence that could be admitted should wait for stored pages."""
        if (fetch := self._fetches.get(sequence)) is not None:
            if fetch.is_over:
                del self._fetches[sequence]
            return not fetch.is_over
        limit = sequence.wants_logits_from
        if limit // PAGE_TOKENS <= cached // PAGE_TOKENS:
            return False
        place = cached // PAGE_TOKENS
        wanted = [sequence.page_content(place, limit)]
        others = (fetch.search for fetch in self._fetches.values() if not fetch.is_over)
        if not any(other.contents[place : place + 1] == wanted for other in others):
            search = self._search(scheduler, sequence, cached)
            self._fetches[sequence] = Fetch(search, self._hierarchy, self._page_arrived)
        return True

    def still_delays(self, sequence: Sequence) -> bool:
        return sequence in self._fetches and not self._fetches[sequence].is_over

    def restore(self, scheduler: Scheduler, seconds: float) -> int:
        """Put arriving pages on the device for about so long, and count them."""
        count = 0
        fetches = [fetch for fetch in self._fetches.values() if not fetch.is_over]
        for fetch in fetches:
            for page, data in fetch.take(seconds / len(fetches)):
                if data is None:
                    self._save_again(scheduler, page)
                elif self._device.place(scheduler, page, data) is not None:
                    count += 1
                else:
                    fetch.is_over = True
                    break
        return count

    def save(self, plan: StepPlan) -> None:
        """Store the pages that the plan has filled. Call it before the commit."""
        for work in plan.work:
            if work.token_source is not None:  # Its token is not known yet.
                continue
            for place in range(work.start // PAGE_TOKENS, work.end // PAGE_TOKENS):
                for group in self._attention:
                    self._save(work.sequence, group, (place + 1) * PAGE_TOKENS)
        for sequence, length, group, number in plan.snapshots:
            self._put(sequence, group, length, self._device.read(group, number))
            for other in self._attention if length % PAGE_TOKENS else ():
                self._save(sequence, other, length)

    def retire(self, scheduler: Scheduler, sequence: Sequence) -> None:
        """Call it before the scheduler lets go of the sequence."""
        if (fetch := self._fetches.pop(sequence, None)) is not None:
            fetch.is_over = True
        if self._takes_snapshots and sequence.computed:
            self._device.finish_copies(scheduler)
            for group in tail_groups(self._states, sequence.computed):
                self._save(sequence, group, sequence.computed)
        pages = [
            Page(group, place, *sequence.page_content(place, sequence.computed))
            for place in range(sequence.computed // PAGE_TOKENS)
            for group in self._attention
        ]
        self._hierarchy.touch(pages)

    def close(self) -> None:
        for fetch in self._fetches.values():
            fetch.is_over = True
        self._hierarchy.close()

    def _search(self, scheduler: Scheduler, sequence: Sequence, cached: int) -> Search:
        limit = sequence.wants_logits_from
        contents = [sequence.page_content(place, limit) for place in range(pages_for(limit))]
        absent: list[list[int]] = [[] for _ in self._states]
        for group in self._attention:
            pool = scheduler.groups[group].pool
            for place in range(limit // PAGE_TOKENS):
                page, length = pool.index.longest_common(*contents[place])
                if length == PAGE_TOKENS:
                    pool.refresh(page)  # So that its successors do not push it out.
                else:
                    absent[group].append(place)
        return Search(self._states, contents, cached, absent)

    def _save_again(self, scheduler: Scheduler, page: Page) -> None:
        if (number := self._device.find(scheduler, page)) is not None:
            self._hierarchy.put(page, self._device.read(page.group, number))

    def _save(self, sequence: Sequence, group: int, length: int) -> None:
        """Store the sequence's page that holds the token before `length`."""
        self._put(sequence, group, length, self._device.read_last(sequence, group, length))

    def _put(self, sequence: Sequence, group: int, length: int, data: memoryview) -> None:
        place = pages_for(length) - 1
        self._hierarchy.put(Page(group, place, *sequence.page_content(place, length)), data)
