"""bitsandbytes' layers: NF4 and FP4 in blocks of the flattened weight, and LLM.int8 by rows."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ITEM_BYTES, StoredArray
from tokenmill.loaders.files import damaged
from tokenmill.loaders.huggingface.store import SafetensorsStore
from tokenmill.loaders.scaled import checked_group
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.formats import FLOATS, Field, Format, Matrix, group_for, numpy_type

ReadScales = Callable[[NDArray[np.intp]], NDArray[Any]]
"""Gives the scales of some blocks, by their numbers."""


class BitsAndBytesStore(SafetensorsStore):
    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        if f"{layer}.SCB" in self.arrays:
            return self._eight_bits(layer, rows, columns)
        for kind in ("nf4", "fp4"):
            if f"{layer}.weight.quant_state.bitsandbytes__{kind}" in self.arrays:
                return self._four_bits(f"{layer}.weight", kind, rows, columns)
        return None

    def _eight_bits(self, layer: str, rows: int, columns: int) -> Tensor:
        codes = self.arrays.take(f"{layer}.weight", ["i8"], (rows, columns))
        maxima = self.arrays.take(f"{layer}.SCB", FLOATS, (rows,))
        if f"{layer}.weight_format" in self.arrays:
            order = self.arrays.take(f"{layer}.weight_format", ["u8"])
            if order.read().any():
                raise ModelLoadError(
                    f"{order} names an order for old GPUs. Save the model with today's "
                    "bitsandbytes, which stores rows."
                )
        scale = Field("f32", group_for(columns, columns))
        format = Format("bitsandbytes 8-bit", "u8", scale, factor=1 / 127)

        def read(start: int, stop: int) -> Matrix:
            own = slice(start, stop)
            scales = maxima.read(own).astype(np.float32)[:, None]
            return Matrix(format, codes.read_bytes(own) ^ np.uint8(0x80), {"scale": scales})

        return Tensor(codes, rows, format, read)

    def _four_bits(self, name: str, kind: str, rows: int, columns: int) -> Tensor:
        state = _State(self.arrays.take(f"{name}.quant_state.bitsandbytes__{kind}", ["u8"]))
        # For sharded training the bytes may be declared as floats.
        stored = self.arrays.take(name, ["u8", *ITEM_BYTES])
        if state.values.get("shape") != [rows, columns] or 2 * stored.size != rows * columns:
            raise self.arrays.misshapen(stored, f"that of {rows} by {columns} codes of 4 bits")
        codes, block = replace(stored, shape=(rows, columns // 2)), state.size("blocksize")
        # A block may run on into the next row.
        group = math.gcd(block, columns)
        checked_group(stored, group, group + 1)
        read_scales, scale = self._block_scales(name, state, -(-rows * columns // block), group)
        values = self.arrays.take(f"{name}.quant_map", FLOATS, (16,))
        levels, factor = _byte_levels(values)
        format = Format(f"bitsandbytes {kind.upper()}", "u4", scale, levels=levels, factor=factor)

        def read(start: int, stop: int) -> Matrix:
            pairs = codes.read_bytes(slice(start, stop))
            own = np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(stop - start, columns)
            blocks = np.arange(start * columns, stop * columns, group) // block
            with np.errstate(over="ignore"):
                scales = read_scales(blocks).astype(numpy_type(scale.type))
            return Matrix(format, own, {"scale": scales.reshape(stop - start, -1)})

        return Tensor(stored, rows, format, read)

    def _block_scales(
        self, name: str, state: "_State", count: int, group: int
    ) -> tuple[ReadScales, Field]:
        if f"{name}.nested_absmax" not in self.arrays:
            return self.arrays.take(f"{name}.absmax", FLOATS, (count,)).read, Field("f32", group)
        # Double quantization leaves 8 bits of each scale, so a half float is fine enough.
        run, offset = state.size("nested_blocksize"), state.number("nested_offset")
        codes = self.arrays.take(f"{name}.absmax", ["u8"], (count,))
        maxima = self.arrays.take(f"{name}.nested_absmax", FLOATS, (-(-count // run),))
        values = self.arrays.take(f"{name}.nested_quant_map", FLOATS, (256,))

        def read(blocks: NDArray[np.intp]) -> NDArray[Any]:
            scales: NDArray[Any] = values.read(codes.read(blocks)) * maxima.read(blocks // run)
            scales += offset
            return scales

        return read, Field("f16", group)


class _State:
    """A layer's settings, which are JSON in a tensor of bytes."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array
        try:
            self.values: dict[str, Any] = dict(json.loads(array.read().tobytes()))
        except (ValueError, TypeError, RecursionError):
            raise damaged(array.path, f"{array.name} is not a JSON object") from None

    def size(self, key: str) -> int:
        value = self.values.get(key)
        if type(value) is not int or not 0 < value < 1 << 31:
            raise damaged(self._array.path, f"{self._array.name} has no valid {key}")
        return value

    def number(self, key: str) -> float:
        value = self.values.get(key)
        if type(value) is not float:
            raise damaged(self._array.path, f"{self._array.name} has no valid {key}")
        return value


def _byte_levels(array: StoredArray) -> tuple[tuple[int, ...], float]:
    values = array.read().astype(np.float64)
    if not (np.isfinite(values).all() and values.any()):
        raise damaged(array.path, f"{array.name} is all zeros, or not finite")
    return _nearest_bytes(tuple(values))


@cache
def _nearest_bytes(values: tuple[float, ...]) -> tuple[tuple[int, ...], float]:
    """The signed bytes, and their common factor, with the least worst error from `values`.

    The integer kernels need bytes. NF4 moves by 0.3% of a block's largest weight at most.
    """
    wanted = np.array(values)
    factors = np.abs(wanted).max() / np.linspace(100, 127.4, 2741)[:, None]
    levels = np.rint(wanted / factors)
    best = np.abs(levels * factors - wanted).max(axis=1).argmin()
    return tuple(map(int, levels[best])), float(factors[best, 0])
