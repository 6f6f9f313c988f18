"""Recent responses, in memory, for `previous_response_id` and retrieval."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass

from tokenmill.server.bodies import Json
from tokenmill.server.errors import ApiError
from tokenmill.server.replies import ascii_json

MAX_RESPONSES = 1000
MAX_CHARACTERS = 128 * 2**20


@dataclass(frozen=True)
class Stored:
    response: Json
    conversation: list[Json]
    """Every item from the first turn to this response's output."""
    size: int


class ResponseStore:
    """An LRU store of responses. The methods are async, since a cluster's store is remote.

    Another caller's response or item gets 404, as if it had never been stored.
    """

    def __init__(self, most: int = MAX_RESPONSES, most_characters: int = MAX_CHARACTERS) -> None:
        self._most = most
        self._most_characters = most_characters
        self._stored: OrderedDict[tuple[str, str], Stored] = OrderedDict()
        self._items: dict[tuple[str, str], Json] = {}
        self._size = 0

    async def add(self, owner: str, response: Json, inputs: list[Json]) -> None:
        size = len(await asyncio.to_thread(ascii_json, [response, inputs]))
        self._stored[owner, response["id"]] = Stored(response, inputs + response["output"], size)
        self._items |= {(owner, item["id"]): item for item in response["output"]}
        self._size += size
        while len(self._stored) > self._most or self._size > self._most_characters:
            await self.remove(*next(iter(self._stored)))

    async def get(self, owner: str, response_id: str, param: str | None = None) -> Stored:
        if (owner, response_id) not in self._stored:
            raise self._missing("response", response_id, param)
        self._stored.move_to_end((owner, response_id))
        return self._stored[owner, response_id]

    async def item(self, owner: str, item_id: str, param: str) -> Json:
        if (owner, item_id) not in self._items:
            raise self._missing("item", item_id, param)
        return self._items[owner, item_id]

    async def remove(self, owner: str, response_id: str) -> None:
        stored = await self.get(owner, response_id)
        del self._stored[owner, response_id]
        for item in stored.response["output"]:
            del self._items[owner, item["id"]]
        self._size -= stored.size

    def _missing(self, kind: str, name: str, param: str | None) -> ApiError:
        message = (
            f"The {kind} {name[:200]!r} is not stored for this caller. "
            f"The server keeps up to {self._most} recent responses, until it stops."
        )
        return ApiError(404, message, param=param, code=f"{kind}_not_found")
