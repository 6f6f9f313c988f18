"""Counts references to the cache's pages. A page is in use, idle with reusable content, or free.

A page that has never had content is blank, and on the host takes no memory yet.

An idle page may be reserved for a request that is about to come. It is then evicted only when a
running sequence can get no other, so a reservation never keeps a sequence from finishing.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable

from tokenmill.scheduler.prefix_index import PrefixIndex, Tokens


class PagePool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.index = PrefixIndex()
        self.may_grow_for_cache: Callable[[], bool] = lambda: True
        """Whether a blank page may be taken to spare an idle one."""
        self._users: dict[int, int] = {}
        # Least recently used first, each with the number of the release that left it idle.
        self._idle: OrderedDict[int, int] = OrderedDict()
        self._free: list[int] = []
        self._blank_in_use: set[int] = set()
        # Blank pages that were given back. All from `_touched` on are blank too.
        self._blank_unused: list[int] = []
        # Each with its owners. These are never in `_idle`, whether or not a sequence holds them.
        self._reserved: dict[int, set[object]] = {}
        self._touched = 0
        self._releases = 0

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def claimed(self) -> int:
        """How many pages take memory, or will once their sequences have written them."""
        return self._touched - len(self._blank_unused)

    @property
    def written(self) -> int:
        return self.claimed - len(self._blank_in_use)

    @property
    def can_recycle(self) -> bool:
        """Whether `allocate` can do without a blank page and a reserved one."""
        return bool(self._free or self._idle)

    @property
    def reserved(self) -> Collection[int]:
        return self._reserved.keys()

    @property
    def has_unreserved_page(self) -> bool:
        """Whether `allocate` would spare the reserved pages."""
        return self.can_recycle or self.claimed < self.capacity

    def is_blank(self, page: int) -> bool:
        return page in self._blank_in_use

    def has_room(self, total: int, shared: Iterable[int] = ()) -> bool:
        """Whether a sequence can hold `total` more pages, the `shared` ones among them."""
        already_paid = sum(page in self._users for page in shared)
        return total - already_paid <= self.capacity - self.in_use

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def refresh(self, page: int) -> None:
        """Make an idle page the last to be evicted."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def reserve(self, page: int, owner: object) -> None:
        """Keep an indexed page for a request that is about to come."""
        self._idle.pop(page, None)
        self._reserved.setdefault(page, set()).add(owner)

    def unreserve(self, owner: object) -> None:
        for page, owners in reversed(list(self._reserved.items())):
            owners.discard(owner)
            if not owners:
                del self._reserved[page]
                if page not in self._users:
                    self._idle[page] = self._releases

    def allocate(self, spared_idle: int = 0) -> int:
        """The latest `spared_idle` idle pages are evicted only if the pool cannot grow."""
        can_grow = not self._free and self.claimed < self.capacity
        if can_grow and (len(self._idle) <= spared_idle or self.may_grow_for_cache()):
            self._free.append(self._take_blank())
        if not self._free:
            unheld = (page for page in reversed(self._reserved) if page not in self._users)
            self._evict(next(iter(self._idle) if self._idle else unheld))
        page = self._free.pop()
        self._users[page] = 1
        return page

    def publish(self, page: int, parent: bytes, tokens: Tokens) -> None:
        self._blank_in_use.discard(page)
        replaced = self.index.publish(page, parent, tokens)
        if replaced is None:
            return
        for owner in self._reserved.pop(replaced, ()):
            self.reserve(page, owner)
        if replaced not in self._users:
            self._evict(replaced)

    def release(self, pages: list[int]) -> None:
        self._releases += bool(pages)
        # The last pages are evicted first: they are of no use without those before them.
        for page in reversed(pages):
            self._drop(page, self._releases)

    def release_early(self, page: int, is_expendable: bool) -> None:
        """Give back one page of a sequence that goes on. An expendable one is evicted first."""
        self._drop(page, 0 if is_expendable else self._releases + 1)
        if is_expendable and page in self._idle:
            self._idle.move_to_end(page, last=False)

    def _drop(self, page: int, release: int) -> None:
        self._users[page] -= 1
        if self._users[page] > 0:
            return
        del self._users[page]
        if page not in self.index:
            self._evict(page)
        elif page not in self._reserved:
            self._idle[page] = release

    def keep_only_latest(self, releases: int) -> None:
        """Evict the idle pages of all sequences but the last few to be released."""
        while self._idle:
            page, release = next(iter(self._idle.items()))
            if release > max(0, self._releases - releases):
                break
            self._evict(page)

    def check(self, held: Iterable[int]) -> None:
        """Raise AssertionError unless the counts agree with the pages that sequences hold."""
        assert Counter(held) == self._users, "the counts of users are wrong"
        idle = [*self._idle, *(page for page in self._reserved if page not in self._users)]
        accounted = sorted([*self._users, *idle, *self._free, *self._blank_unused])
        assert accounted == list(range(self._touched)), "a page is lost, or in two states"
        assert self._blank_in_use <= self._users.keys(), "an unused page counts as claimed"
        assert self._touched <= self.capacity, "the pool outgrew its capacity"
        assert all(page in self.index for page in idle), "an idle page has no content"
        assert not any(page in self.index for page in self._free), "a free page is still indexed"

    def _take_blank(self) -> int:
        page = self._blank_unused.pop() if self._blank_unused else self._touched
        self._touched = max(self._touched, page + 1)
        self._blank_in_use.add(page)
        return page

    def _evict(self, page: int) -> None:
        self._idle.pop(page, None)
        self._reserved.pop(page, None)
        self.index.forget(page)
        if self.is_blank(page):
            self._blank_in_use.remove(page)
            self._blank_unused.append(page)
        else:
            self._free.append(page)
