"""Softmax attention over a paged KV cache, with its masks and its changes to the scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, Heads, WeightSlicer, columns_of, groups_of, whole_units
from tokenmill.ir.state import KeysAndValues, StateGroup, StateKind
from tokenmill.ir.weights import WeightSpecs

MOST_SINKS = 256
"""The CPU kernel reads the sink tokens of a window as one segment of attention."""

MaskKind = Literal[
    "causal", "bidirectional", "cross", "chunk", "spans", "windows", "tree", "indices"
]
"""Which keys a query sees. A token's place is its index in its sequence's cache.

- causal: those up to its own, within the style's `window` if there is one.
- bidirectional: all of its sequence, or with a `window` those less than so many places away. A
  config for transformers gives the furthest distance, which is one less.
- cross: the encoder's output, with which the sequence begins.
- chunk: those up to its own in its chunk of `window` places (Llama 4).
- spans: as causal, but a row of an image also sees the later rows of that image (Gemma 3). A span
  is a run of negative tokens in the batch, so a batch may begin within one, but must not end there.
- windows: all of its window, which is a run of rows with one token type (Qwen2.5-VL's tower). It
  keeps no cache.
- tree: the first `mask_input[0]` places, then its ancestors at the places `mask_input[1:]`, then
  its own. Distances are counted along that path. -1 pads the row.
- indices: those of the places in `mask_input` that are not after its own (DeepSeek V3.2's sparse
  attention), in any order. -1 pads the row. A query that sees nothing gives zeros.
"""
_MASKS_WITH_INPUT: tuple[MaskKind, ...] = ("tree", "indices")
_MASKS_WITH_WINDOW = ("causal", "bidirectional", "chunk", "spans")


@dataclass(frozen=True)
class DistanceBias:
    """T5's relative position bias: a learned score for each head and bucket of distances."""

    weight: str
    """A vector of [bucket, head]."""
    buckets: tuple[int, ...]
    """The bucket of each distance, from the furthest back to as far ahead. Others are clipped."""


@dataclass(frozen=True)
class AttentionStyle:
    head_size: int
    """Of a query and a key."""
    scale: float
    mask: MaskKind = "causal"
    window: int | None = None
    """The most places that a query sees behind it, its own included."""
    sinks: int = 0
    """The first tokens that stay visible beside the window (StreamingLLM; Xiao et al., 2023)."""
    softcap: float | None = None
    """A score becomes softcap * tanh(score / softcap), as in Gemma 2."""
    slopes: tuple[float, ...] = ()
    """ALiBi: a score gains its head's slope times the key's position less the query's."""
    distance_bias: DistanceBias | None = None
    sink_logits: str | None = None
    """A vector with a score for each head, which joins the softmax but has no value (gpt-oss)."""
    value_size: int | None = None
    """Of a value, where that is not `head_size`."""
    values_in_keys: bool = False
    """Whether a value is the start of its key, as in latent attention (DeepSeek-V2)."""

    @property
    def out_size(self) -> int:
        """The size of a value, and so of a head of the result."""
        return self.value_size or self.head_size

    def cache(self, kv_heads: int) -> StateGroup:
        """The state of one layer in this style."""
        stored_size = 0 if self.values_in_keys else self.out_size
        layer = KeysAndValues(kv_heads, self.head_size, stored_size, self.has_records)
        kind: StateKind = "window" if self.window else "full"
        return StateGroup(kind, (layer,), self.window, self.sinks, is_chunked=self.mask == "chunk")

    @property
    def has_records(self) -> bool:
        return self.values_in_keys or self.mask == "indices"


@dataclass(frozen=True)
class Attention(Op):
    """Stores the keys and values, if there are any, then attends with the queries, if any.

    queries: [tokens, heads * head_size]; keys: [tokens, kv_heads * head_size]; values: [tokens,
    kv_heads * out_size]; the result: [tokens, heads * out_size]. Consecutive heads share a KV head.
    Without keys, it reads what another operation has stored in its slot. Causal queries may then
    be those of the output rows alone, and so is the result.
    """

    integer_inputs = ("mask_input",)

    queries: Value | None
    keys: Value | None
    values: Value | None
    kv_heads: int
    style: AttentionStyle
    is_cached: bool = True
    """If not, nothing is kept, and the batch must hold whole sequences."""
    mask_input: Value | None = None
    """A row for each token, which `MaskKind` explains."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self._check_keys_and_values()
        self._check_mask()
        if self.queries is None:
            return [Shape("tokens", 1)]  # Nothing reads it.
        style = self.style
        heads, rest = divmod(self.queries.width, style.head_size)
        self.require(not rest and heads % self.kv_heads == 0, "the queries do not fit the KV heads")
        self.require(len(style.slopes) in (0, heads), f"{heads} heads need as many slopes")
        self.require(style.sinks <= MOST_SINKS, f"a window has at most {MOST_SINKS} sink tokens")
        self.require_vector(weights, style.sink_logits, heads)
        if bias := style.distance_bias:
            buckets, rest = divmod(weights[bias.weight].rows, heads)
            fits = not rest and max(bias.buckets) < buckets
            self.require(fits, f"{bias.weight} needs a value for each bucket and head")
        return [Shape(self.queries.rows, heads * style.out_size)]

    def _check_keys_and_values(self) -> None:
        style = self.style
        has_every_token = all(value.rows == "tokens" for value in self.inputs())
        only_looks_back = self.keys is None and style.mask == "causal"
        self.require(has_every_token or only_looks_back, "it needs every token")
        if self.keys is None:
            self.require(self.queries and self.slot, "without keys, it needs queries and a slot")
        else:
            width = self.kv_heads * style.head_size
            self.require(self.keys.width == width, f"the keys must have {width} columns")
        if self.keys is None or style.values_in_keys:
            self.require(self.values is None, "it has no use for values")
        else:
            width = self.kv_heads * style.out_size
            fits = self.values and self.values.width == width
            self.require(fits, f"the values must have {width} columns")
        if style.values_in_keys:
            self.require(style.out_size <= style.head_size, "the values do not fit in the keys")

    def _check_mask(self) -> None:
        mask, window, given = self.style.mask, self.style.window, self.mask_input
        fault = f"the mask {mask} {'takes no' if given else 'needs a'} mask_input"
        self.require((given is not None) == (mask in _MASKS_WITH_INPUT), fault)
        self.require(not window or mask in _MASKS_WITH_WINDOW, f"the mask {mask} takes no window")
        self.require(mask != "windows" or not self.is_cached, "the mask windows keeps no cache")
        self.require(window or mask != "chunk", "the mask chunk needs a window")
        by_distance = self.style.sinks or self.style.slopes or self.style.distance_bias
        fault = "the mask indices takes no sinks, slopes or distance bias"
        self.require(mask != "indices" or not by_distance, fault)

    def weight_names(self) -> Iterator[str | None]:
        yield self.style.sink_logits
        if self.style.distance_bias:
            yield self.style.distance_bias.weight

    def state(self) -> StateGroup | None:
        return self.style.cache(self.kv_heads) if self.is_cached else None

    def options(self) -> Mapping[str, bool]:
        style = self.style
        masks: tuple[MaskKind, ...] = (
            "bidirectional",
            "cross",
            "chunk",
            "spans",
            "windows",
            *_MASKS_WITH_INPUT,
        )
        return {
            **{f"{mask}_mask": style.mask == mask for mask in masks},
            "window": bool(style.window) and style.mask in ("causal", "spans"),
            "bidirectional_window": bool(style.window) and style.mask == "bidirectional",
            "sinks": style.sinks > 0,
            "softcap": bool(style.softcap),
            "slopes": bool(style.slopes),
            "distance_bias": style.distance_bias is not None,
            "sink_logits": style.sink_logits is not None,
            "value_size": style.out_size != style.head_size,
            "values_in_keys": style.values_in_keys,
            "no_cache": not self.is_cached,
            "store_only": self.queries is None,
            "shared_cache": self.keys is None,
            "output_rows": self.queries is not None and self.queries.rows == "outputs",
        }

    def heads(self) -> Heads:
        return Heads(self.style.out_size, self.kv_heads)

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        style = self.style
        if self.queries is None or self.keys is None or style.distance_bias:
            return None
        heads = whole_units(columns, style.out_size)
        if heads is None or (kv_heads := groups_of(heads, self._heads_per_group)) is None:
            return None
        reads = [(self.queries, columns_of(heads, style.head_size))]
        # Every rank needs all of a latent key, so what makes it may have other readers too.
        is_latent = style.values_in_keys and self.kv_heads == 1
        if not is_latent or self.keys.source == self.queries.source:
            reads.append((self.keys, columns_of(kv_heads, style.head_size)))
        if self.values is not None:
            reads.append((self.values, columns_of(kv_heads, style.out_size)))
        return reads

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        heads = np.unique(columns // self.style.out_size)
        slopes, sink_logits = self.style.slopes, self.style.sink_logits
        style = replace(
            self.style,
            slopes=slopes and tuple(slopes[head] for head in heads),
            sink_logits=sink_logits and slicer.rows(sink_logits, heads),
        )
        return replace(self, kv_heads=len(np.unique(heads // self._heads_per_group)), style=style)

    @property
    def _heads_per_group(self) -> int:
        return self.out.width // self.style.out_size // self.kv_heads
