"""A GGUF array of any type as a tensor."""

from dataclasses import replace

import numpy as np

from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.loaders.scaled import with_global_scale
from tokenmill.loaders.tensors import Tensor, float_tensor
from tokenmill.quant.encoding import EncodedRows
from tokenmill.quant.formats import FLOATS, Field, Format, Matrix, group_for, numpy_type

MATRIX_TYPES = (*FLOATS, "e4m3", *BLOCK_TYPES)


def stored_tensor(array: StoredArray) -> Tensor:
    """The array's first axis gives the rows."""
    if array.dtype in FLOATS:
        return float_tensor(array)
    rows, kind = array.shape[0], BLOCK_TYPES.get(array.dtype)
    if kind is not None and kind.encoding is not None:
        return Tensor(array, rows, kind.format, EncodedRows(kind.encoding, array.read_rows))
    if kind is not None:
        return Tensor(array, rows, kind.format, lambda *span: kind.read(array.read_rows(*span)))
    format = Format("F8_E4M3", "e4m3", Field("f16", group_for(array.shape[-1], array.shape[-1])))

    def read(start: int, stop: int) -> Matrix:
        codes = array.read_rows(start, stop).view(numpy_type(array.dtype))
        return Matrix(format, codes, {"scale": np.ones((len(codes), 1), np.float16)})

    return Tensor(array, rows, format, read)


def with_stored_scale(
    arrays: ArrayCatalog, tensor: Tensor, name: str, member: int | None, planned: tuple[str, ...]
) -> Tensor:
    """NAME.scale multiplies a NAME.weight of NVFP4 or FP8. A stack has one for each expert.

    Scales whose names end in one of `planned` are left to the plan, as Gemma 4's router takes one.
    """
    weight, scale = arrays.look(name), name.removesuffix("weight") + "scale"
    if weight.dtype not in ("NVFP4", "e4m3"):
        return tensor
    arrays.skip(name.removesuffix("weight") + "input_scale")  # For activations of few bits.
    if scale not in arrays or scale.endswith(planned):
        return tensor
    members = 1 if member is None else weight.shape[0]
    scales = replace(arrays.take(scale, FLOATS, (members,)), shape=(members, 1))
    return with_global_scale(tensor, arrays.member(scales, member or 0))
