"""Keys for the beginnings of a request, and the replica that last had each of them."""

import json
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from typing import NamedTuple

import xxhash

from tokenmill.frontend.request import Chat, Completions, Request

_BLOCK = 128
# Many conversations share a short system prompt, and it is not worth sending them all one way.
_SHORTEST_OPENING = 2000
_MOST_KEYS = 64
_MOST_KEYS_KEPT = 200_000
_MOST_UNSHARED = 1000


class Placement(NamedTuple):
    """A request with these prefix keys went to this replica."""

    keys: list[int]
    replica: str


class PrefixTable:
    """The replica that last had each prefix key. The least recently used keys are evicted."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, str] = OrderedDict()
        self._new: deque[Placement] = deque(maxlen=_MOST_UNSHARED)

    def holder(self, keys: list[int], replicas: Container[str]) -> str | None:
        """The one of `replicas` that had the longest of these prefixes."""
        holders = (self._holders.get(key) for key in reversed(keys))
        return next((one for one in holders if one is not None and one in replicas), None)

    def record(self, placement: Placement) -> None:
        """Note a request that this process has routed, for `take_new` to pass on to its peers."""
        self.learn(placement)
        self._new.append(placement)

    def learn(self, placement: Placement) -> None:
        for key in placement.keys:
            self._holders[key] = placement.replica
            self._holders.move_to_end(key)
        while len(self._holders) > _MOST_KEYS_KEPT:
            self._holders.popitem(last=False)

    def take_new(self) -> list[Placement]:
        new = list(self._new)
        self._new.clear()
        return new


table = PrefixTable()
"""The table of this process. Serve builds the request routers, so they cannot be handed one."""


def prefix_keys(model: str, work: object) -> list[int]:
    """The hashes of the prefixes of a request for text, shortest first."""
    if not isinstance(work, Request):
        return []
    chain = xxhash.xxh3_64(_bytes([model, work.model, work.cache_salt]))
    keys, size = [], 0
    for piece, is_own in _pieces(work.input):
        chain.update(piece)
        size += len(piece)
        if is_own or size >= _SHORTEST_OPENING:
            keys.append(chain.intdigest())
    # The first keys match what conversations share, and the last keys match the previous turn.
    return keys if len(keys) <= _MOST_KEYS else keys[: _MOST_KEYS // 2] + keys[-_MOST_KEYS // 2 :]


def _pieces(given: Chat | Completions) -> Iterator[tuple[bytes, bool]]:
    """The parts of a prompt, each with whether it belongs to this conversation alone."""
    if isinstance(given, Chat):
        yield _bytes(given.tools), False
        for message in given.messages:
            yield _bytes(message), message.role not in ("system", "developer")
    else:
        prompt = given.prompts[0]
        for start in range(0, min(len(prompt), _BLOCK * 4096), _BLOCK):
            yield _bytes(prompt[start : start + _BLOCK]), True


def _bytes(value: object) -> bytes:
    return json.dumps(value, default=vars).encode()
