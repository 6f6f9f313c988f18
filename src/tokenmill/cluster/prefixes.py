"""Keys for the beginnings of a request, by which its conversation is known again."""

import json
from collections.abc import Iterator

import xxhash

from tokenmill.server.models.jobs import Job

_BLOCK = 128
# Many conversations share a short system prompt, and it is not worth sending them all one way.
_SHORTEST_OPENING = 2000
_MOST_KEYS = 64


def prefix_keys(job: Job) -> list[int]:
    """Shortest first. The request has not been checked yet, so its fields may be anything."""
    given = job.arguments
    chain = xxhash.xxh3_64(_bytes([given.get("model"), given.get("cache_salt")]))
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
