"""A dictionary that records which keys are read, so that a loader can name the others."""

from collections.abc import Mapping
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
