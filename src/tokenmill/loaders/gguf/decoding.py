"""A GGUF array of any type as a tensor."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.loaders.scaled import with_global_scale
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import FLOATS, Field, Format, Matrix, group_for, numpy_type

MATRIX_TYPES = (*FLOATS, "e4m3", *BLOCK_TYPES)


def decoder(array: StoredArray) -> tuple[Format, Callable[[Bytes], Matrix]]:
    """The array's format, and what makes a matrix of the bytes of some rows."""
    if kind := BLOCK_TYPES.get(array.dtype):
        return kind.format, kind.read
    dtype = numpy_type(array.dtype)
    if array.dtype in FLOATS:
        return FLOATS[array.dtype], lambda data: Matrix(FLOATS[array.dtype], data.view(dtype))
    format = Format("F8_E4M3", "e4m3", Field("f16", group_for(array.shape[-1], array.shape[-1])))
    return format, lambda data: Matrix(
        format, data.view(dtype), {"scale": np.ones((len(data), 1), np.float16)}
    )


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
