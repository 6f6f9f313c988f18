"""What a model keeps of the tokens that it has seen."""

from dataclasses import dataclass
from typing import Literal

CacheFormat = Literal["f16", "q16", "q8", "q4"]
StateKind = Literal["full", "window", "recurrent"]

PAGE_TOKENS = 16
Q4_GROUP = 32


def pages_for(tokens: int) -> int:
    """How many pages of a KV cache hold so many tokens."""
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class KeysAndValues:
    """One layer's KV cache, which grows by a key and a value for each token and head."""

    heads: int
    head_size: int
    value_size: int
    """0 where the values are a view of the keys, and so take no room."""
    has_records: bool = False
    """Whether each token must lie in one piece, for latent attention or to be read alone."""

    @property
    def stored_sizes(self) -> tuple[int, ...]:
        """Of a key, and of a value if that takes room."""
        return (self.head_size, self.value_size) if self.value_size else (self.head_size,)


@dataclass(frozen=True)
class BlockKeys:
    """A paged cache with one key for each block of `stride` tokens, and no values.

    A key lies in the page of its block's last token, so a page depends on no later token.
    """

    size: int
    stride: int

    @property
    def page_keys(self) -> int:
        """The most keys in one page."""
        return -(-PAGE_TOKENS // self.stride)


@dataclass(frozen=True)
class RecurrentState:
    """One float32 array for each sequence. It starts as zeros, and each token updates it."""

    shape: tuple[int, ...]


LayerState = KeysAndValues | BlockKeys | RecurrentState


@dataclass(frozen=True)
class StateGroup:
    """Layers that share a block table. A recurrent page is the whole state at one position."""

    kind: StateKind
    layers: tuple[LayerState, ...] = ()
    window: int | None = None
    """How many of the latest tokens are kept."""
    sinks: int = 0
    """How many of the first tokens are kept beside the window."""
    format: CacheFormat = "f16"
    """Of keys and values. With q16 and q8, each head of one is integers with one scale.

    With q4 it is rotated first, and each `Q4_GROUP` elements have a multiplier too.
    """
    is_chunked: bool = False
    """Whether the window jumps from one chunk of its size to the next, instead of sliding."""


def recurrent(*shape: int) -> StateGroup:
    """The state of an operation that keeps one array for each sequence."""
    return StateGroup("recurrent", (RecurrentState(shape),))
