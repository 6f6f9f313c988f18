"""The description of a matrix that every loader ends in, and every back end packs from."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FloatFormat = Literal["f32", "f16", "bf16"]
IntegerFormat = Literal["q8", "q4"]
WeightFormat = FloatFormat | IntegerFormat

FLOAT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
INTEGER_BITS = {"q8": 8, "q4": 4}
GROUP_SIZE = 32


def float_type(format: FloatFormat) -> np.dtype[Any]:
    if format != "bf16":
        return np.dtype(np.float32) if format == "f32" else np.dtype(np.float16)
    # This import takes half a second, which a start from the packed cache need not spend.
    import ml_dtypes

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


@dataclass(frozen=True)
class FloatMatrix:
    values: NDArray[Any]

    def dequantize(self) -> NDArray[np.float32]:
        return self.values.astype(np.float32)


@dataclass(frozen=True)
class IntegerMatrix:
    """A weight is (its code - 2 ** (bits - 1)) times its group's scale."""

    codes: NDArray[np.uint8]
    """[rows, groups, GROUP_SIZE]; the last group is filled up with weights of zero."""
    scales: NDArray[np.float16]
    """[rows, groups]"""
    bits: int
    columns: int

    def dequantize(self) -> NDArray[np.float32]:
        steps = self.codes.astype(np.float32) - np.float32(2 ** (self.bits - 1))
        values = steps * self.scales.astype(np.float32)[:, :, None]
        return values.reshape(len(values), -1)[:, : self.columns]


Matrix = FloatMatrix | IntegerMatrix
