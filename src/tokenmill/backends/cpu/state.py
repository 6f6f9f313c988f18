"""The layout of a state group's pages. native/kernels/attention_layout.h has that of a layer."""

import math
import platform
from functools import partial
from itertools import accumulate

from tokenmill.backends.cpu.memory import CACHE_LINE, round_up
from tokenmill.backends.cpu.records import FieldValue
from tokenmill.ir.state import (
    PAGE_TOKENS,
    Q4_GROUP,
    BlockKeys,
    CacheFormat,
    KeysAndValues,
    LayerState,
    StateGroup,
)

_HEAD_PADDING = 16
_SCALE_BYTES = 4


def fastest_cache_format(has_integer_weights: bool) -> CacheFormat:
    """x86 multiplies 16-bit integers faster than floats, and Arm does not.

    Quantized weights already meet 8-bit activations, so q16 adds no error that could be measured.
    Other models keep the arithmetic of floats throughout.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return "q16" if is_x86 and has_integer_weights else "f16"


def packaged_cache_format(has_integer_weights: bool) -> str:
    """With "auto", the runtime that opens a package makes `fastest_cache_format`'s choice."""
    return "auto" if has_integer_weights else "f16"


def page_bytes(group: StateGroup) -> int:
    # An odd number of these units spreads one head's pages over the sets of the processor's cache.
    unit = 1024
    return (round_up(_layer_starts(group)[-1], unit) // unit | 1) * unit


def state_fields(group: StateGroup, pages: int) -> dict[str, FieldValue]:
    """The group's record in a lowered program."""
    return {
        "recurrent": group.kind == "recurrent",
        "format": group.format,
        "pages": pages,
        "page_bytes": page_bytes(group),
        "layer_starts": _layer_starts(group)[:-1],
        "layer_bytes": [_layer_bytes(group, layer) for layer in group.layers],
    }


def padded(head_size: int) -> int:
    return round_up(head_size, _HEAD_PADDING)


def _stored_bytes(format: CacheFormat, size: int) -> int:
    """Of one key or value, with its scale."""
    match format:
        case "f16":
            return 2 * padded(size)
        case "q16":
            return 2 * padded(size) + _SCALE_BYTES
        case "q8":
            return padded(size) + _SCALE_BYTES
        case "q4":
            return -(-size // Q4_GROUP) * (Q4_GROUP // 2 + 1) + _SCALE_BYTES


def _layer_bytes(group: StateGroup, layer: LayerState) -> int:
    stored_bytes = partial(_stored_bytes, group.format)
    if isinstance(layer, KeysAndValues):
        return layer.heads * PAGE_TOKENS * sum(map(stored_bytes, layer.stored_sizes))
    if isinstance(layer, BlockKeys):
        return layer.page_keys * stored_bytes(layer.size)
    return 4 * math.prod(layer.shape[:-1]) * padded(layer.shape[-1])


def _layer_starts(group: StateGroup) -> list[int]:
    sizes = (round_up(_layer_bytes(group, layer), CACHE_LINE) for layer in group.layers)
    return [0, *accumulate(sizes)]
