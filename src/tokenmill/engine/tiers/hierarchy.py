"""The tiers together, nearest first. Every page is written to all of them."""

import hashlib
from collections.abc import Sequence

from tokenmill.engine.tiers.search import Page
from tokenmill.engine.tiers.store import VERSION, Entry, Store
from tokenmill.engine.tiers.tier import Tier
from tokenmill.scheduler.prefix_index import page_key, root_key


class CacheHierarchy:
    def __init__(self, stores: Sequence[Store], identity: Sequence[str], place_bytes: int) -> None:
        """`identity` is all that decides a page's bytes, apart from its root and tokens.

        `place_bytes` is what each 16 tokens add to the pages that a later one depends on.
        """
        self._place_bytes = place_bytes
        self._tiers = [Tier(store) for store in stores]
        self._namespace = root_key(str(VERSION), *identity)

    def has(self, pages: list[Page]) -> list[bool]:
        keys = list(map(self._key, pages))
        lacking = keys
        for tier in self._tiers:
            if lacking:
                lacking = [
                    k for k, is_in in zip(lacking, tier.has(lacking), strict=True) if not is_in
                ]
        nowhere = set(lacking)
        return [key not in nowhere for key in keys]

    def get(self, page: Page) -> memoryview | None:
        key = self._key(page)
        for index, tier in enumerate(self._tiers):
            if (data := tier.get(key)) is not None:
                self._write(page, data, self._tiers[:index])
                return data
        return None

    def put(self, page: Page, data: memoryview) -> None:
        self._write(page, data, self._tiers)

    def lost(self, pages: list[Page]) -> list[Page]:
        """Those of the pages that some tier should have, and lacks."""
        lost: set[Page] = set()
        for tier in self._tiers:
            due = [page for page in pages if self._fits(page, tier)]
            stored = tier.has(list(map(self._key, due)), when_in_doubt=True)
            lost.update(page for page, is_in in zip(due, stored, strict=True) if not is_in)
        return [page for page in pages if page in lost]

    def touch(self, pages: list[Page]) -> None:
        """Mark pages as used. The first is evicted last, since the others depend on it."""
        keys = list(map(self._key, reversed(pages)))
        for tier in self._tiers:
            tier.touch(keys)

    def close(self) -> None:
        for tier in self._tiers:
            tier.close()

    def _write(self, page: Page, data: memoryview, tiers: list[Tier]) -> None:
        entry = Entry(self._key(page), data)
        for tier in tiers:
            if self._fits(page, tier):
                tier.put(entry)

    def _fits(self, page: Page, tier: Tier) -> bool:
        """Whether to store a page. A sequence longer than a tier must not evict its own start."""
        return (page.place + 1) * self._place_bytes < tier.capacity

    def _key(self, page: Page) -> str:
        content = page_key(page.parent, page.tokens)
        return hashlib.sha256(self._namespace + bytes([page.group]) + content).hexdigest()
