"""Typed access to a checkpoint's config.json."""

import math
from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.errors import ModelLoadError


class Config:
    """A missing key and a null both mean the default. With no default, the key is required."""

    def __init__(self, values: Mapping[str, Any], where: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._where = where

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, problem: str) -> ModelLoadError:
        return ModelLoadError(f"{self._where}: {problem}")

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.error(f"{key} must be a positive whole number, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != count:
            raise self.error(f"{key} must be a list of {count} numbers")
        return [Config({key: value}, self._where).number(key) for value in values]

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.error(f"{key} must be true or false, not {value!r}")
        return value

    def choice(self, key: str, supported: tuple[str, ...], default: str | None = None) -> str:
        value = self._get(key, default)
        if value not in supported:
            raise self.error(f"{key} {value!r} is not supported; use {', '.join(supported)}")
        return str(value)

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            raise self.error(f"{key} must be an object, not {value!r}")
        return Config(value, f"{self._where}, {key}")

    def _get(self, key: str, default: object) -> Any:
        if key not in self.values and default is None:
            raise self.error(f"{key} is missing")
        return self.values.get(key, default)
