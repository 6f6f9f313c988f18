"""Rounds float weights to 8 or 4 bits, with a half-float scale for each group of 32."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.quant.formats import GROUP_SIZE, IntegerMatrix

QUANTIZER_VERSION = 1
"""Raise this when the same weights would get other codes: it is part of cache keys."""


def quantize(values: NDArray[Any], bits: int) -> IntegerMatrix:
    """Raises ValueError if a weight is not finite, or too large for a half-float scale."""
    rows, columns = values.shape
    padded = np.pad(values.astype(np.float32), ((0, 0), (0, -columns % GROUP_SIZE)))
    groups = padded.reshape(rows, -1, GROUP_SIZE)
    zero = 2 ** (bits - 1)

    # Codes reach one step further below zero than above, so the scale takes the sign that puts
    # the group's largest weight there.
    largest = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2)
    with np.errstate(over="ignore", invalid="ignore"):
        scales = (largest / -zero).astype(np.float16)
    if not np.isfinite(scales).all():
        raise ValueError("it holds values that are not finite, or too large to quantize")

    steps = scales.astype(np.float32)
    groups *= np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    np.rint(groups, out=groups)
    groups += zero
    codes = np.clip(groups, 0, 2 * zero - 1, out=groups).astype(np.uint8)
    return IntegerMatrix(codes, scales[:, :, 0], bits, columns)
