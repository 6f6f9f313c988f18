"""Copies single pages into and out of the device's KV cache. Only the engine's thread may."""

from collections.abc import Callable

from tokenmill.contracts.backend import NativeExecutor
from tokenmill.engine.tiers.search import Page
from tokenmill.ir.state import StateGroup, pages_for
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence

# What each side of a transfer may hold outside its KV cache, unless one page is larger.
_BUFFER_BYTES = 64 << 20


class DevicePages:
    def __init__(self, executor: NativeExecutor, states: tuple[StateGroup, ...]) -> None:
        self.states = states
        self.page_bytes = [executor.export_page(group, 0).nbytes for group in range(len(states))]
        self.pages_a_buffer = max(1, _BUFFER_BYTES // max(self.page_bytes))
        self.on_import: Callable[[int, int], None] = lambda group, number: None
        """Is told of each page that is filled here, and so not by a batch."""
        self._executor = executor

    def find(self, scheduler: Scheduler, page: Page) -> int | None:
        """The number of a page in the prefix index that can stand in for this one."""
        index = scheduler.groups[page.group].pool.index
        is_recurrent = self.states[page.group].kind == "recurrent"
        match = index.longest_whole if is_recurrent else index.longest_common
        number, length = match(page.parent, page.tokens)
        return number if length == len(page.tokens) else None

    def place(self, scheduler: Scheduler, page: Page, data: memoryview) -> int | None:
        """Import a page as an idle one. Returns its number, or None if the pool has no room."""
        pool = scheduler.groups[page.group].pool
        if not pool.has_unreserved_page:
            return None
        self.finish_copies(scheduler)
        # The prompt's earlier pages were just imported as idle ones, and must not be evicted.
        number = pool.allocate(spared_idle=page.place)
        self._import(page.group, number, data)
        pool.publish(number, page.parent, page.tokens)
        pool.release_early(number, is_expendable=False)
        return number

    def read(self, group: int, number: int) -> memoryview:
        return self._executor.export_page(group, number)

    def read_last(self, sequence: Sequence, group: int, length: int) -> memoryview:
        """The page of a running sequence that holds the token before `length`."""
        is_recurrent = self.states[group].kind == "recurrent"
        pages = sequence.block_tables[group].pages
        return self.read(group, pages[0 if is_recurrent else pages_for(length) - 1])

    def finish_copies(self, scheduler: Scheduler) -> None:
        """Copies that wait for the next batch must come before any other use of their pages."""
        for group, source, target in scheduler.take_copies():
            self._import(group, target, self.read(group, source))

    def _import(self, group: int, number: int, data: memoryview) -> None:
        self._executor.import_page(group, number, data)
        self.on_import(group, number)
