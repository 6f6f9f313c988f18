"""What each kind of state needs of its pages. The scheduler treats them all alike."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tokenmill.contracts.batch import PAGE_TOKENS, pages_for
from tokenmill.ir.state import StateGroup
from tokenmill.scheduler.page_pool import PagePool
from tokenmill.scheduler.sequence import Holding, Sequence

Copies = list[tuple[int, int, int]]


@dataclass(frozen=True)
class GroupLimits:
    state: StateGroup
    pages: int


def most_pages_held(state: StateGroup, chunk_tokens: int) -> int | None:
    """By one sequence, however long. None if there is no such bound."""
    if state.kind == "recurrent":
        return 1
    if state.window is None:
        return None
    return pages_for(state.sinks) + pages_for(state.window + chunk_tokens) + 1


def passed_pages(state: StateGroup, computed: int) -> range:
    """The pages that no token from here on will see."""
    sink_pages = pages_for(state.sinks)
    first_seen = 0 if state.window is None else (computed + 1 - state.window) // PAGE_TOKENS
    return range(sink_pages, first_seen) if first_seen > sink_pages else range(0)


class Group(ABC):
    def __init__(self, index: int, limits: GroupLimits, chunk_tokens: int) -> None:
        self.pool = PagePool(limits.pages)
        self._index = index
        self._state = limits.state
        self._chunk_tokens = chunk_tokens
        self._branch_pages: dict[Sequence, list[int]] = {}

    @property
    def has_branches(self) -> bool:
        """Whether drafts in flight hold pages, which their step's result will free."""
        return bool(self._branch_pages)

    @abstractmethod
    def cached_length(self, sequence: Sequence, limit: int) -> int:
        """The furthest point up to `limit` from which cached pages let the sequence go on."""

    @abstractmethod
    def can_admit(self, sequence: Sequence, cached: int) -> bool: ...

    @abstractmethod
    def admit(self, sequence: Sequence, cached: int, copies: Copies) -> Holding:
        """A copy's source may just have been handed out, but copies run before any write."""

    @abstractmethod
    def grow(self, sequence: Sequence, copies: Copies) -> bool:
        """Make room for the sequence's next step, or return False."""

    @abstractmethod
    def reserve(self, sequence: Sequence, pages: list[int], length: int) -> bool:
        """Make room for tokens up to `length` that may be taken back, or return False.

        `pages` is the sequence's own page table, or that of a branch of its draft.
        """

    @abstractmethod
    def advance(self, sequence: Sequence) -> None:
        """Called when more of the sequence is computed."""

    def adopt_branch(self, sequence: Sequence, pages: list[int]) -> None:
        """Put the pages of a branch of its draft in the place of the sequence's own."""
        own = self._holding(sequence).pages
        for index in range(sequence.computed // PAGE_TOKENS, len(pages)):
            if index < len(own) and own[index] == pages[index]:
                continue
            if index < len(own):
                # It may be in the index with the end of the prompt, for other choices to copy.
                self.pool.release_early(own[index], is_expendable=False)
            self._branch_pages[sequence].remove(pages[index])
            own[index : index + 1] = [pages[index]]

    def release_branches(self, sequence: Sequence) -> None:
        for page in self._branch_pages.pop(sequence, ()):
            self.pool.release_early(page, is_expendable=True)

    def release(self, sequence: Sequence) -> None:
        self.release_branches(sequence)
        self._publish_last_page(sequence)
        self.pool.release(self._holding(sequence).held())

    @abstractmethod
    def _publish_last_page(self, sequence: Sequence) -> None: ...

    def _holding(self, sequence: Sequence) -> Holding:
        return sequence.holdings[self._index]


class AttentionGroup(Group):
    """A page for every 16 tokens. With a window, those that it has passed are given back."""

    def cached_length(self, sequence: Sequence, limit: int) -> int:
        best = run_start = 0
        for index in range(pages_for(limit)):
            _, length = self.pool.index.longest_common(*sequence.page_content(index, limit))
            end = index * PAGE_TOKENS + length
            if length and (run_start == 0 or run_start <= passed_pages(self._state, end).stop):
                best = end
            if length < PAGE_TOKENS:
                if self._state.window is None or index < pages_for(self._state.sinks):
                    break
                run_start = index + 1
        return best

    def can_admit(self, sequence: Sequence, cached: int) -> bool:
        needed = self._pages_wanted(sequence, cached) - len(passed_pages(self._state, cached))
        return self.pool.has_room(needed, self._shared(sequence, cached).held())

    def admit(self, sequence: Sequence, cached: int, copies: Copies) -> Holding:
        holding = self._shared(sequence, cached)
        whole, rest = divmod(cached, PAGE_TOKENS)
        source = self._cached_page(sequence, whole, cached) if rest else None
        for page in holding.held():
            self.pool.share(page)
        holding.pages += [
            self.pool.allocate() for _ in range(whole, self._pages_wanted(sequence, cached))
        ]
        if source is not None:
            copies.append((self._index, source, holding.pages[whole]))
        return holding

    def grow(self, sequence: Sequence, copies: Copies) -> bool:
        length = PAGE_TOKENS * self._pages_wanted(sequence, sequence.computed)
        return self.reserve(sequence, self._holding(sequence).pages, length)

    def reserve(self, sequence: Sequence, pages: list[int], length: int) -> bool:
        while len(pages) * PAGE_TOKENS < length:
            if not self.pool.has_room(1):
                return False
            pages.append(self.pool.allocate())
            if pages is not self._holding(sequence).pages:
                self._branch_pages.setdefault(sequence, []).append(pages[-1])
        return True

    def advance(self, sequence: Sequence) -> None:
        holding = self._holding(sequence)
        while (holding.published + 1) * PAGE_TOKENS <= sequence.computed:
            self._publish_last_page(sequence)
            holding.published += 1
        if sequence.pending == 0 and not sequence.caught_up_once:
            self._publish_last_page(sequence)
        if self._state.window is not None and (
            passed := passed_pages(self._state, sequence.computed)
        ):
            for index in range(max(holding.gone.stop, passed.start), passed.stop):
                self.pool.release_early(holding.pages[index], is_expendable=True)
                holding.pages[index] = 0
            holding.gone = passed

    def _publish_last_page(self, sequence: Sequence) -> None:
        """Offer the computed part of the first page that is not yet whole in the index."""
        holding = self._holding(sequence)
        parent, tokens = sequence.page_content(holding.published, sequence.computed)
        if tokens:
            self.pool.publish(holding.pages[holding.published], parent, tokens)

    def _pages_wanted(self, sequence: Sequence, computed: int) -> int:
        known = len(sequence.tokens)
        return pages_for(
            known if self._state.window is None else min(known, computed + self._chunk_tokens)
        )

    def _shared(self, sequence: Sequence, cached: int) -> Holding:
        gone, whole = passed_pages(self._state, cached), cached // PAGE_TOKENS
        pages = [0 if i in gone else self._cached_page(sequence, i, cached) for i in range(whole)]
        return Holding(pages, gone, whole)

    def _cached_page(self, sequence: Sequence, index: int, cached: int) -> int:
        return self.pool.index.longest_common(*sequence.page_content(index, cached))[0]


class RecurrentGroup(Group):
    """One page, which is changed in place. The index holds snapshots of it."""

    def cached_length(self, sequence: Sequence, limit: int) -> int:
        for index in reversed(range(pages_for(limit))):
            _, length = self.pool.index.longest_whole(*sequence.page_content(index, limit))
            if length:
                return index * PAGE_TOKENS + length
        return 0

    def can_admit(self, sequence: Sequence, cached: int) -> bool:
        return self.pool.has_room(1)

    def admit(self, sequence: Sequence, cached: int, copies: Copies) -> Holding:
        if cached == 0:
            return Holding([self.pool.allocate()])
        content = sequence.page_content(pages_for(cached) - 1, cached)
        source, _ = self.pool.index.longest_whole(*content)
        self.pool.share(source)  # Spares it, unless there is no other page to have.
        holding = Holding([source], is_snapshot=True)
        self._leave_snapshot(holding, copies)
        return holding

    def grow(self, sequence: Sequence, copies: Copies) -> bool:
        if (holding := self._holding(sequence)).is_snapshot:
            self._leave_snapshot(holding, copies)
        return True

    def reserve(self, sequence: Sequence, pages: list[int], length: int) -> bool:
        return False

    def advance(self, sequence: Sequence) -> None:
        if sequence.computed in sequence.stops:
            self._publish_last_page(sequence)
            self._holding(sequence).is_snapshot = True

    def _leave_snapshot(self, holding: Holding, copies: Copies) -> None:
        """Go on with a copy if there is room for one, and otherwise give up the snapshot."""
        (snapshot,) = holding.pages
        holding.is_snapshot = False
        if not self.pool.has_room(1):
            self.pool.index.forget(snapshot)
            return
        holding.pages = [self.pool.allocate()]
        copies.append((self._index, snapshot, holding.pages[0]))
        self.pool.release_early(snapshot, is_expendable=False)

    def _publish_last_page(self, sequence: Sequence) -> None:
        if computed := sequence.computed:
            content = sequence.page_content(pages_for(computed) - 1, computed)
            self.pool.publish(self._holding(sequence).pages[0], *content)


def open_group(index: int, limits: GroupLimits, chunk_tokens: int) -> Group:
    kind = RecurrentGroup if limits.state.kind == "recurrent" else AttentionGroup
    return kind(index, limits, chunk_tokens)
