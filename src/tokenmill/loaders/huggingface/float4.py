"""4-bit floats (e2m1) in safetensors: [outputs, inputs / 2] bytes, with the low nibble first."""

from dataclasses import replace

from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.huggingface.store import SafetensorsStore
from tokenmill.loaders.scaled import POWERS_OF_TWO
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.bits import unpack_bits
from tokenmill.quant.formats import Field, Matrix
from tokenmill.quant.recipes import MXFP4, NVFP4

FLOAT4_BYTES = ("u8", "i8", "f4")
"""The types under which pairs of codes are saved."""
_FORMATS = {
    **dict.fromkeys(POWERS_OF_TWO, MXFP4),
    "e4m3": NVFP4,
    "f32": replace(MXFP4, name="FP4", scale=Field("f32", 32), factor=0.5),
}
FLOAT4_SCALES = tuple(_FORMATS)


def float4_tensor(
    arrays: ArrayCatalog, codes: StoredArray, scales: StoredArray, rows: int, columns: int
) -> Tensor:
    """The type of the scales tells MXFP4 from NVFP4."""
    format = _FORMATS[scales.dtype]
    group = format.fields["scale"].group
    if columns % group or codes.shape[:1] != (rows,) or 2 * codes.size != rows * columns:
        raise arrays.misshapen(codes, f"that of {rows} by {columns} codes of 4 bits")
    if scales.shape != (rows, columns // group):
        raise arrays.misshapen(scales, str((rows, columns // group)))
    if scales.dtype != "f32":
        scales = replace(scales, dtype="u8")

    def read(start: int, stop: int) -> Matrix:
        own = slice(start, stop)
        return Matrix(format, unpack_bits(codes.read_bytes(own), 4), {"scale": scales.read(own)})

    return Tensor(codes, rows, format, read)


class Mxfp4Store(SafetensorsStore):
    """gpt-oss's experts. Unlike its float stacks, these are [experts, outputs, inputs]."""

    def _quantized_member(self, stack: str, member: int, rows: int, columns: int) -> Tensor | None:
        if f"{stack}_blocks" not in self.arrays:
            return None
        codes = self.arrays.member(self.arrays.take(f"{stack}_blocks", ["u8"]), member)
        scales = self.arrays.member(self.arrays.take(f"{stack}_scales", POWERS_OF_TWO), member)
        return float4_tensor(self.arrays, codes, scales, rows, columns)
