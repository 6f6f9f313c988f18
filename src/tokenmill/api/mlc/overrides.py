"""MLC LLM's `--overrides key=value;key=value`."""

from collections.abc import Iterator
from typing import Any

from tokenmill.config.engine import EngineConfig
from tokenmill.config.option import options_of
from tokenmill.contracts.errors import ConfigError

_OVERRIDE_NAMES = {
    "context_window_size": "max_single_sequence_length",
    "max_total_seq_length": "max_total_sequence_length",
}


def read_overrides(text: str) -> Iterator[tuple[str, str, Any]]:
    """Yields each key as it was written, its field of EngineConfig, and its validated value."""
    options = options_of(EngineConfig)
    for piece in filter(str.strip, text.split(";")):
        key, has_value, value = (part.strip() for part in piece.partition("="))
        declared = options.get(_OVERRIDE_NAMES.get(key, key))
        if declared is None or not has_value:
            keys = ", ".join(sorted([*options, *_OVERRIDE_NAMES]))
            raise ConfigError(
                f"--overrides: {piece.strip()!r} is not key=value with one of {keys}."
            )
        parse = declared.option.parse or str
        yield key, declared.name, declared.validate(parse(value), f"--overrides: {key}")
