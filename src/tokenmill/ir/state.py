"""What a model keeps of the tokens that it has seen."""

from dataclasses import dataclass
from typing import Literal

CacheFormat = Literal["f16", "q8"]
StateKind = Literal["full", "window", "recurrent"]


@dataclass(frozen=True)
class KeysAndValues:
    heads: int
    head_size: int


@dataclass(frozen=True)
class LatestRows:
    rows: int
    width: int


@dataclass(frozen=True)
class HeadMatrices:
    heads: int
    key_size: int
    value_size: int


LayerState = KeysAndValues | LatestRows | HeadMatrices


@dataclass(frozen=True)
class StateGroup:
    """Layers that share a page table. A recurrent page is the whole state at one position."""

    kind: StateKind
    layers: tuple[LayerState, ...] = ()
    window: int | None = None
    sinks: int = 0
    format: CacheFormat = "f16"
    """Of keys and values. With q8, each head of one is bytes with one scale."""
