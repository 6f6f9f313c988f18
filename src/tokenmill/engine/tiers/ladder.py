"""The tiers together, nearest first. Every page is written to all of them."""

import hashlib
from collections.abc import Sequence

from tokenmill.engine.tiers.search import Page
from tokenmill.engine.tiers.store import VERSION, Store
from tokenmill.engine.tiers.tier import Tier
from tokenmill.scheduler.prefix_index import page_key, root_key


class Ladder:
    def __init__(self, stores: Sequence[Store], identity: Sequence[str]) -> None:
        """`identity` is all that decides a page's bytes, apart from its root and tokens."""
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
                for nearer in self._tiers[:index]:
                    nearer.put(key, data)
                return data
        return None

    def put(self, page: Page, data: memoryview) -> None:
        for tier in self._tiers:
            tier.put(self._key(page), data)

    def touch(self, pages: list[Page]) -> None:
        keys = list(map(self._key, pages))
        for tier in self._tiers:
            tier.touch(keys)

    def close(self) -> None:
        for tier in self._tiers:
            tier.close()

    def _key(self, page: Page) -> str:
        content = page_key(page.parent, page.tokens)
        return hashlib.sha256(self._namespace + bytes([page.group]) + content).hexdigest()
