"""Typed access to a checkpoint's config.json."""

import sys
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.limits import DEFAULT_IMAGE_TOKENS
from tokenmill.ir.plan import Pooling
from tokenmill.system.tracked import TrackedDict

Tap = int | Literal["middle", "final"]
"""A hidden state: the input of a layer, which may count from the end, or the last norm's output."""


@dataclass(frozen=True)
class Overrides:
    """What shapes a plan besides config.json: the engine's options and the model's other files."""

    context_window: int | None = None
    sliding_window: int | None = None
    sink_tokens: int = 0
    """How many first tokens stay visible to a sliding window (StreamingLLM, arXiv:2309.17453)."""
    pooling: Pooling | None = None
    stored_tensors: Container[str] = ()
    """The names of the checkpoint's tensors, for the weights that a config does not announce."""
    taps: tuple[Tap, ...] = ()
    """The hidden states that a draft head reads."""
    image_settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of the model's image processor."""
    image_origin: str = "preprocessor_config.json"
    image_refusal: str | None = None
    """Why the model is to be traced without its vision tower, as a clause for an error."""
    max_image_tokens: int = DEFAULT_IMAGE_TOKENS
    """A bound for the processors that give a larger picture more tokens."""


@dataclass
class _Section:
    """An object of config.json that a family opened, and the keys that it read there."""

    stored: dict[str, Any]
    read: set[str] = field(default_factory=set)


class Config:
    """The values of a config.json, with readers that check them and name the file in errors.

    A missing key and a null both mean the default. With no default, the key is required.
    Reads are recorded, also through copies and sections, for `models/unread_keys.py`.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        where: str = "config.json",
        overrides: Overrides | None = None,
        *,
        path: tuple[str, ...] = (),
        sections: dict[tuple[str, ...], _Section] | None = None,
    ) -> None:
        given = {key: value for key, value in values.items() if value is not None}
        self._path = path
        self._sections = {} if sections is None else sections
        self.values = TrackedDict(given, self._sections.setdefault(path, _Section(given)).read)
        self.overrides = overrides or Overrides()
        self.where = where

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_values(self, **values: Any) -> "Config":
        """A copy in which these values replace the stored ones."""
        given = {key: value for key, value in values.items() if value is not None}
        return self._copy(self.values | given)

    def with_defaults(self, **values: Any) -> "Config":
        return self._copy(values | self.values)

    def with_aliases(self, **stored_keys: str) -> "Config":
        """A copy with Llama's keys for a family's own: `with_aliases(hidden_size="n_embd")`."""
        return self.with_defaults(**{key: self.values.get(own) for key, own in stored_keys.items()})

    def text_part(self) -> "Config":
        """The text model's config, which a multimodal checkpoint keeps under `text_config`."""
        if "text_config" not in self:
            return self
        # The outer keys belong to the other towers, but for one that transformers hands down.
        self.ignore(*self.values.keys() - {"is_causal"})
        return self.section("text_config").with_defaults(
            tie_word_embeddings=self.values.get("tie_word_embeddings")
        )

    def is_architecture(self, ending: str) -> bool:
        names = self.values.get("architectures")
        return isinstance(names, list) and any(str(name).endswith(ending) for name in names)

    def refuse(self, key: str, *, unless: object) -> None:
        """Raises if `key` is set to anything but the one value that is implemented."""
        if self.values.get(key, unless) != unless:
            raise self.error(f"{key} {self.values[key]!r} is not supported")

    def ignore(self, *keys: str) -> None:
        """Declares that these keys have no effect on this model's arithmetic."""
        self.values.read.update(keys)

    def unread(self) -> Iterator[tuple[tuple[str, ...], str, Any]]:
        """The section's path, the key and the value of all that is neither read nor ignored."""
        for path, section in self._sections.items():
            for key, value in section.stored.items():
                if key not in section.read:
                    yield path, key, value

    def error(self, problem: str) -> ModelLoadError:
        return ModelLoadError(f"{self.where}: {problem}")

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
        return [Config({key: value}, self.where).choice(key, supported) for value in values]

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != count:
            raise self.error(f"{key} must be a list of {count} numbers")
        return [Config({key: value}, self.where).number(key) for value in values]

    def whole_numbers(self, key: str, least: int = 0) -> tuple[int, ...]:
        """A list of at least so many numbers from 0 up to 2**63. By default it is empty."""
        values = self._get(key, [])
        is_list = isinstance(values, list) and len(values) >= least
        if not is_list or not all(type(own) is int and 0 <= own < 2**63 for own in values):
            raise self.error(f"{key} must be a list of {least} or more whole numbers")
        return tuple(values)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.error(f"{key} must be true or false, not {value!r}")
        return value

    def text(self, key: str) -> str:
        value = self._get(key, None)
        if not isinstance(value, str):
            raise self.error(f"{key} must be a string, not {value!r}")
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
        where, path = f"{self.where}, {key}", (*self._path, key)
        return Config(value, where, self.overrides, path=path, sections=self._sections)

    def _copy(self, values: Mapping[str, Any]) -> "Config":
        return Config(values, self.where, self.overrides, path=self._path, sections=self._sections)

    def _get(self, key: str, default: object) -> Any:
        if key not in self.values and default is None:
            raise self.error(f"{key} is missing")
        return self.values.get(key, default)
