"""Measures how deeply a JSON-like value is nested, before recursive code reads it."""

from collections.abc import Iterator
from typing import Any

_CONTAINERS = (dict, list, tuple)
_SCALARS = {str, int, float, bool, type(None)}
_SLICE = 16_384


def is_nested_deeper(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        # By identity, since YAML can name one value any number of times.
        containers = {id(item): item for item in _containers_in(level)}
        if not containers:
            return False
        level = []
        for container in containers.values():
            level += container.values() if isinstance(container, dict) else container
    return True


def _containers_in(items: list[Any]) -> Iterator[Any]:
    """A request may have millions of numbers, so slices of those are passed over at C's speed."""
    for start in range(0, len(items), _SLICE):
        some = items[start : start + _SLICE]
        if not _SCALARS.issuperset(map(type, some)):
            yield from (item for item in some if isinstance(item, _CONTAINERS))
