"""Typed access to a checkpoint's config.json."""

import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.plan import Pooling

Tap = int | Literal["middle", "final"]
"""The input of a layer, which may count from the end, or the state after the last norm."""


@dataclass(frozen=True)
class Wishes:
    """What shapes a plan apart from config.json."""

    context_window: int | None = None
    sliding_window: int | None = None
    sinks: int = 0
    pooling: Pooling | None = None
    stored_tensors: Container[str] = ()
    taps: tuple[Tap, ...] = ()


class Config:
    """A missing key and a null both mean the default. With no default, the key is required."""

    def __init__(
        self, values: Mapping[str, Any], where: str = "config.json", wishes: Wishes | None = None
    ) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.wishes = wishes or Wishes()
        self._where = where

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_values(self, **values: Any) -> "Config":
        given = {key: value for key, value in values.items() if value is not None}
        return Config(self.values | given, self._where, self.wishes)

    def with_defaults(self, **values: Any) -> "Config":
        return Config(values | self.values, self._where, self.wishes)

    def with_aliases(self, **stored_keys: str) -> "Config":
        return self.with_defaults(**{key: self.values.get(own) for key, own in stored_keys.items()})

    def text_part(self) -> "Config":
        """Of a model that may have other parts too."""
        if "text_config" not in self:
            return self
        return self.section("text_config").with_defaults(
            tie_word_embeddings=self.values.get("tie_word_embeddings")
        )

    def is_architecture(self, ending: str) -> bool:
        names = self.values.get("architectures")
        return isinstance(names, list) and any(str(name).endswith(ending) for name in names)

    def refuse(self, key: str, *, unless: object) -> None:
        if self.values.get(key, unless) != unless:
            raise self.error(f"{key} {self.values[key]!r} is not supported")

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
        if type(value) not in (int, float) or not 0 < value < sys.float_info.max:
            raise self.error(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def token(self, key: str, vocabulary_size: int) -> int:
        value = self._get(key, None)
        if type(value) is not int or not 0 <= value < vocabulary_size:
            raise self.error(f"{key} must be a token of the vocabulary, not {value!r}")
        return value

    def choices(self, key: str, supported: tuple[str, ...]) -> list[str]:
        values = self._get(key, None)
        if not isinstance(values, list) or not values:
            raise self.error(f"{key} must be a list")
        return [Config({key: value}, self._where).choice(key, supported) for value in values]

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
        return Config(value, f"{self._where}, {key}", self.wishes)

    def _get(self, key: str, default: object) -> Any:
        if key not in self.values and default is None:
            raise self.error(f"{key} is missing")
        return self.values.get(key, default)
