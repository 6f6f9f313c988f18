"""Random matrices of every kind of format that a loader can give."""

from dataclasses import replace

import numpy as np

from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.quant.formats import FLOATS, Field, Format, Matrix, bits_of, numpy_type
from tokenmill.quant.recipes import NVFP4

_OTHERS = [
    Format("zero points", "u4", Field("f16", 128), zero=Field("u4", 128)),
    Format("crossing groups", "u8", Field("bf16", 96), zero=Field("u8", 96)),
    Format("by row", "u8", Field("f32", 4096)),
    Format("three bits", "u3", Field("f16", 40)),
    Format("e4m3", "e4m3", Field("f32", 128)),
    Format("e5m2", "e5m2", Field("bf16", 4096)),
    Format("powers of two", "e4m3", Field("e8m0", 32), factor=2.0),
    replace(NVFP4, name="global scale", superscale=Field("f32", 256)),
]
FORMATS = {
    f.name: f for f in (*FLOATS.values(), *(t.format for t in BLOCK_TYPES.values()), *_OTHERS)
}


def random_matrix(random, name, rows, columns):
    format = FORMATS[name]
    fields = {
        role: _random(random, field.type, (rows, -(-columns // field.group)))
        for role, field in format.fields.items()
    }
    return Matrix(format, _random(random, format.codes, (rows, columns)), fields)


def _random(random, kind, shape):
    if kind == "e8m0":
        return random.choice([0, 1, 2, *range(120, 128)], shape).astype(np.uint8)
    if kind in ("odd4", "ue4m3"):
        return random.integers(0, 16 if kind == "odd4" else 72, shape).astype(np.uint8)
    if kind[0] in "ui":
        lowest = -(2 ** (bits_of(kind) - 1)) if kind[0] == "i" else 0
        return (lowest + random.integers(0, 2 ** bits_of(kind), shape)).astype(numpy_type(kind))
    return random.normal(size=shape).astype(numpy_type(kind))
