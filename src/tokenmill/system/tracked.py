"""Containers that record what is asked of them, so that a loader can name the rest."""

from collections.abc import Container, Mapping
from typing import Any


class TrackedDict(dict[str, Any]):
    """Adds each key that `[]` or `get` asks for to `read`. `in` and iteration are not reads."""

    def __init__(self, values: Mapping[str, Any], read: set[str] | None = None) -> None:
        super().__init__(values)
        self.read = set() if read is None else read

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        self.read.add(key)
        return super().get(key, default)


class TrackedNames:
    """Adds each name that `in` finds to `found`."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self.found: set[str] = set()

    def __contains__(self, name: object) -> bool:
        if is_found := name in self._names:
            self.found.add(str(name))
        return is_found
