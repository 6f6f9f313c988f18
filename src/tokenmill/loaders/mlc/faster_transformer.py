"""The 4-bit matrices of q4f16_ft, which lie as FasterTransformer's kernels load them.

The order is that of Turing and later GPUs. Four outputs take turns in tiles of 64 inputs, and each
32 inputs are shuffled for the tensor cores.
"""

from dataclasses import replace

import numpy as np

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.scaled import checked_group
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.bits import unpack_bits
from tokenmill.quant.formats import Field, Format, Matrix

_OUTPUTS, _INPUTS = 4, 64
_MIDDLE, _LARGEST = 8, 7


def faster_transformer_tensor(arrays: ArrayCatalog, layer: str, rows: int, columns: int) -> Tensor:
    """The weight of [rows, columns], with one scale for each row."""
    packed = arrays.take(f"{layer}.q_weight", ["i8"], (columns, rows // 2))
    scales = arrays.take(f"{layer}.q_scale", ["f16"], (1, rows))
    if rows % _OUTPUTS or columns % _INPUTS:
        raise arrays.misshapen(packed, f"whole tiles of {_OUTPUTS} by {_INPUTS}")
    tiles = replace(packed, shape=(rows // _OUTPUTS, _OUTPUTS * columns // 2))
    format = Format("q4f16_ft", "u4", Field("f16", checked_group(scales, columns, columns)))

    def read(start: int, stop: int) -> Matrix:
        first, skipped = divmod(start, _OUTPUTS)
        nibbles = unpack_bits(tiles.read_bytes(slice(first, -(-stop // _OUTPUTS))), 4)
        # The last four axes: a half of the tile, a word, its low or high half, and a nibble there.
        # That nibble holds the input 32 * half + 8 * nibble + 2 * word + (1 in the high half).
        tiled = nibbles.reshape(len(nibbles), -1, _OUTPUTS, 2, 4, 2, 4)
        codes = tiled.transpose(0, 2, 1, 3, 6, 4, 5).reshape(-1, columns)
        codes = codes[skipped : skipped + stop - start]
        scale = scales.read((0, slice(start, stop)))
        # A row's largest weight has the largest code. Nothing else tells Volta's order from this.
        reach = np.abs(codes.astype(np.int8) - _MIDDLE).max(axis=1)
        if (reach[scale >= np.finfo(np.float16).tiny] < _LARGEST).any():
            raise ModelLoadError(
                f"{packed} is not in the order of Turing and later GPUs. "
                "Use a copy of the model in q4f16_1."
            )
        return Matrix(format, codes, {"scale": scale[:, None]})

    return Tensor(packed, rows, format, read)
