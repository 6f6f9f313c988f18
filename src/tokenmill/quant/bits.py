"""Small integers within bytes, lowest bits first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def unpack_bits(data: Bytes, bits: int, run: int = 1) -> Bytes:
    """Unpacks fields of `bits` bits along the last axis, to one byte each.

    Each `run` of bytes gives all its lowest fields, then all the next, as in GGUF's blocks.
    """
    runs = data.reshape(*data.shape[:-1], -1, run)
    values = np.empty((*runs.shape[:-1], 8 // bits, run), np.uint8)
    for place in range(8 // bits):
        np.bitwise_and(runs >> np.uint8(place * bits), (1 << bits) - 1, out=values[..., place, :])
    return values.reshape(*data.shape[:-1], -1)


def pack_bits(values: NDArray[Any], bits: int, run: int = 1) -> Bytes:
    """The inverse of `unpack_bits`. Higher bits of the values are dropped."""
    places = values.reshape(*values.shape[:-1], -1, 8 // bits, run) & np.uint8((1 << bits) - 1)
    data: Bytes = places[..., 0, :].copy()
    for place in range(1, 8 // bits):
        data |= places[..., place, :] << np.uint8(place * bits)
    return data.reshape(*values.shape[:-1], -1)
