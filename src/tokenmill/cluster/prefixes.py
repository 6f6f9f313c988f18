"""Keys for the beginnings of a request, and the replica that last had each of them."""

import json
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, NamedTuple

import xxhash

if TYPE_CHECKING:  # The shared actor imports this module, and needs no engine.
    from tokenmill.server.models.jobs import Job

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
    """The least recently used keys go first."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, str] = OrderedDict()
        self._new: deque[Placement] = deque(maxlen=_MOST_UNSHARED)

    def holder(self, keys: list[int], replicas: Container[str]) -> str | None:
        """The one of `replicas` that had the longest of these prefixes."""
        holders = (self._holders.get(key) for key in reversed(keys))
        return next((one for one in holders if one is not None and one in replicas), None)

    def record(self, placement: Placement) -> None:
        """One of this process's own, which `take_new` passes on."""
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
"""This process's own. Serve builds the request routers, so they cannot be handed one."""


def prefix_keys(model: str, job: "Job") -> list[int]:
    """Shortest first. The request has not been checked yet, so its fields may be anything."""
    given = job.arguments
    chain = xxhash.xxh3_64(_bytes([model, given.get("model"), given.get("cache_salt")]))
    keys, size = [], 0
    for piece, is_own in _pieces(given.get("tools"), given.get("messages"), given.get("prompt")):
        chain.update(piece)
        size += len(piece)
        if is_own or size >= _SHORTEST_OPENING:
            keys.append(chain.intdigest())
    # The first stand for what conversations share, and the last for the turn before.
    return keys if len(keys) <= _MOST_KEYS else keys[: _MOST_KEYS // 2] + keys[-_MOST_KEYS // 2 :]


def _pieces(tools: object, messages: object, prompt: object) -> Iterator[tuple[bytes, bool]]:
    """Each with whether it belongs to this conversation alone."""
    if isinstance(messages, list):
        yield _bytes(tools), False
        for message in messages:
            is_rule = isinstance(message, dict) and message.get("role") in ("system", "developer")
            yield _bytes(message), not is_rule
    elif isinstance(prompt, str | list):
        for start in range(0, min(len(prompt), _BLOCK * 4096), _BLOCK):
            yield _bytes(prompt[start : start + _BLOCK]), True


def _bytes(value: object) -> bytes:
    try:
        return json.dumps(value).encode()
    except RecursionError:  # The replica will refuse it.
        return b""
