"""The block manager of each kind of state group. The scheduler treats them all alike."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tokenmill.ir.state import PAGE_TOKENS, StateGroup, pages_for
from tokenmill.scheduler.page_pool import PagePool
from tokenmill.scheduler.sequence import BlockTable, Sequence, page_array

Copies = list[tuple[int, int, int]]
"""Each is (state group, from page, to page)."""


@dataclass(frozen=True)
class GroupLimits:
    state: StateGroup
    pages: int


def most_pages_held(state: StateGroup, chunk_tokens: int) -> int | None:
    """The most pages that a sequence of any length needs at once, or None without a bound."""
    if state.kind == "recurrent":
        return 1
    if state.window is None:
        return None
    return pages_for(state.sinks) + pages_for(state.window + chunk_tokens) + 1


def passed_pages(state: StateGroup, computed: int) -> range:
    """The indices of the pages that a window has passed after `computed` tokens."""
    if state.window is None:
        return range(0)
    behind = computed % state.window if state.is_chunked else state.window - 1
    sink_pages, first_seen = pages_for(state.sinks), (computed - behind) // PAGE_TOKENS
    return range(sink_pages, first_seen) if first_seen > sink_pages else range(0)


class Group(ABC):
    """Gives the pages of one pool to sequences, and offers computed ones to the prefix index."""

    def __init__(self, index: int, limits: GroupLimits, chunk_tokens: int) -> None:
        self.pool = PagePool(limits.pages)
        self._index = index
        self._state = limits.state
        self._chunk_tokens = chunk_tokens

    @abstractmethod
    def cached_length(self, sequence: Sequence, limit: int) -> int:
        """The furthest point up to `limit` from which cached pages let the sequence go on."""

    @abstractmethod
    def can_admit(self, sequence: Sequence, cached: int) -> bool:
        """Whether the pool has room for a sequence that goes on from `cached` tokens."""

    @abstractmethod
    def admit(self, sequence: Sequence, cached: int, copies: Copies) -> BlockTable:
        """Give a sequence its first pages, and append the copies that fill them.

        A copy's source may be allocated again at once, since copies run before any write.
        """

    @abstractmethod
    def grow(self, sequence: Sequence) -> bool:
        """Make room for the sequence's next chunk, or return False."""

    @abstractmethod
    def reserve(self, sequence: Sequence, table: BlockTable, length: int) -> bool:
        """Make room for unconfirmed tokens up to `length`, or return False.

        `table` is the sequence's own block table, or that of a branch of its draft.
        """

    @abstractmethod
    def confirm(self, sequence: Sequence, table: BlockTable, count: int) -> None:
        """Keep the state of the first `count` unconfirmed tokens, as reserved in `table`."""

    @abstractmethod
    def advance(self, sequence: Sequence) -> None:
        """Publish and free what the sequence's newly computed tokens allow."""

    def needs_blank_page(self, sequence: Sequence) -> bool:
        """Whether the next page that the sequence begins would take more memory."""
        return False

    def release_scratch(self, sequence: Sequence) -> None:
        """Free the pages of the tokens that were not confirmed."""
        scratch = self._block_table(sequence).scratch
        while scratch:
            self.pool.release_early(scratch.pop(), is_expendable=True)

    def release(self, sequence: Sequence) -> None:
        """Give back all of a sequence's pages. What it has computed stays in the prefix index."""
        self.release_scratch(sequence)
        self._publish_last_page(sequence)
        self.pool.release(self._block_table(sequence).held())

    @abstractmethod
    def _publish_last_page(self, sequence: Sequence) -> None: ...

    def _block_table(self, sequence: Sequence) -> BlockTable:
        return sequence.block_tables[self._index]


class AttentionGroup(Group):
    """A page of keys and values for every 16 tokens (PagedAttention, arXiv:2309.06180).

    With a sliding window, the pages that it has passed are given back.
    """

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

    def admit(self, sequence: Sequence, cached: int, copies: Copies) -> BlockTable:
        table = self._shared(sequence, cached)
        whole, rest = divmod(cached, PAGE_TOKENS)
        source = self._cached_page(sequence, whole, cached) if rest else None
        for page in table.held():
            self.pool.share(page)
        for index in range(whole, self._pages_wanted(sequence, cached)):
            table.put(index, self.pool.allocate())
        if source is not None:
            copies.append((self._index, source, table.pages[whole]))
        return table

    def grow(self, sequence: Sequence) -> bool:
        length = PAGE_TOKENS * self._pages_wanted(sequence, sequence.computed)
        return self.reserve(sequence, self._block_table(sequence), length)

    def reserve(self, sequence: Sequence, table: BlockTable, length: int) -> bool:
        own = self._block_table(sequence)
        while len(table.pages) * PAGE_TOKENS < length:
            if not self.pool.has_room(1):
                return False
            table.put(len(table.pages), self.pool.allocate())
            if table is not own:
                own.scratch.append(table.pages[-1])
        return True

    def confirm(self, sequence: Sequence, table: BlockTable, count: int) -> None:
        own = self._block_table(sequence)
        for index in range(sequence.computed // PAGE_TOKENS, len(table.pages)):
            page = table.pages[index]
            if index < len(own.pages) and own.pages[index] == page:
                continue
            if index < len(own.pages):
                # It may be in the index with the end of the prompt, for other choices to copy.
                self.pool.release_early(own.pages[index], is_expendable=False)
            own.scratch.remove(page)
            own.put(index, page)

    def advance(self, sequence: Sequence) -> None:
        table = self._block_table(sequence)
        while (table.published + 1) * PAGE_TOKENS <= sequence.computed:
            self._publish_last_page(sequence)
            table.published += 1
        if sequence.pending == 0 and not sequence.caught_up_once:
            self._publish_last_page(sequence)
        if self._state.window is not None and (
            passed := passed_pages(self._state, sequence.computed)
        ):
            for index in range(max(table.freed.stop, passed.start), passed.stop):
                self.pool.release_early(table.pages[index], self._is_expendable(sequence, index))
                table.put(index, 0)
            table.freed = passed

    def needs_blank_page(self, sequence: Sequence) -> bool:
        pages, following = self._block_table(sequence).pages, pages_for(sequence.computed)
        if following < len(pages):
            return self.pool.is_blank(pages[following])
        return following < pages_for(len(sequence.tokens)) and not self.pool.can_recycle

    def _is_expendable(self, sequence: Sequence, index: int) -> bool:
        """Whether a passed page lies outside every window from which others are likely to go on.

        One missing page makes a window useless, so each window is widened by a page for prompts
        that diverge slightly earlier.
        """
        return not any(
            passed_pages(self._state, max(0, length - PAGE_TOKENS)).stop
            <= index
            < pages_for(length)
            for length in sequence.snapshot_lengths
        )

    def _publish_last_page(self, sequence: Sequence) -> None:
        """Offer the computed part of the first page that is not yet whole in the index."""
        table = self._block_table(sequence)
        parent, tokens = sequence.page_content(table.published, sequence.computed)
        if tokens:
            self.pool.publish(table.pages[table.published], parent, tokens)

    def _pages_wanted(self, sequence: Sequence, computed: int) -> int:
        known = len(sequence.tokens)
        return pages_for(
            known if self._state.window is None else min(known, computed + self._chunk_tokens)
        )

    def _shared(self, sequence: Sequence, cached: int) -> BlockTable:
        freed, whole = passed_pages(self._state, cached), cached // PAGE_TOKENS
        pages = [0 if i in freed else self._cached_page(sequence, i, cached) for i in range(whole)]
        return BlockTable(page_array(pages), freed, whole)

    def _cached_page(self, sequence: Sequence, index: int, cached: int) -> int:
        return self.pool.index.longest_common(*sequence.page_content(index, cached))[0]


class RecurrentGroup(Group):
    """One page with a sequence's whole state, which is changed in place.

    The state can go back only to where a copy was written: a scratch page after each unconfirmed
    token, or a snapshot in the prefix index.
    """

    def cached_length(self, sequence: Sequence, limit: int) -> int:
        for index in reversed(range(pages_for(limit))):
            _, length = self.pool.index.longest_whole(*sequence.page_content(index, limit))
            if length:
                return index * PAGE_TOKENS + length
        return 0

    def can_admit(self, sequence: Sequence, cached: int) -> bool:
        return self.pool.has_room(1)

    def admit(self, sequence: Sequence, cached: int, copies: Copies) -> BlockTable:
        if cached == 0:
            return BlockTable(page_array([self.pool.allocate()]), is_recurrent=True)
        content = sequence.page_content(pages_for(cached) - 1, cached)
        snapshot, _ = self.pool.index.longest_whole(*content)
        self.pool.share(snapshot)  # Keeps `allocate` from evicting it.
        if not self.pool.has_room(1):  # Without room for a copy, the snapshot is given up.
            self.pool.index.forget(snapshot)
            return BlockTable(page_array([snapshot]), is_recurrent=True)
        page = self.pool.allocate()
        copies.append((self._index, snapshot, page))
        self.pool.release_early(snapshot, is_expendable=False)
        return BlockTable(page_array([page]), is_recurrent=True)

    def grow(self, sequence: Sequence) -> bool:
        return True

    def reserve(self, sequence: Sequence, table: BlockTable, length: int) -> bool:
        # A fork would start from a state of the same batch.
        if table is not self._block_table(sequence):
            return False
        while len(sequence.tokens) + len(table.scratch) < length:
            if not self.pool.has_room(1):
                return False
            table.scratch.append(self.pool.allocate())
        return True

    def confirm(self, sequence: Sequence, table: BlockTable, count: int) -> None:
        earlier = table.pages[0]
        table.put(0, table.scratch[count - 1])
        table.scratch[count - 1] = earlier

    def advance(self, sequence: Sequence) -> None:
        pass

    def _publish_last_page(self, sequence: Sequence) -> None:
        if computed := sequence.computed:
            content = sequence.page_content(pages_for(computed) - 1, computed)
            self.pool.publish(self._block_table(sequence).pages[0], *content)


def open_group(index: int, limits: GroupLimits, chunk_tokens: int) -> Group:
    kind = RecurrentGroup if limits.state.kind == "recurrent" else AttentionGroup
    return kind(index, limits, chunk_tokens)
