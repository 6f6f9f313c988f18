"""Rounds float weights to a format, searching for the scales that lose the least."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.native import _native
from tokenmill.quant.formats import SUPER_GROUP, Field, Format, Matrix, numpy_type

Floats = NDArray[np.float32]

QUANTIZER_VERSION = 2
"""Raise this when the same weights would get other codes: it is part of cache keys."""

# The search would overflow not far beyond this.
_LARGEST_WEIGHT = 1e9
_LARGEST_FLOATS = {"e4m3": 448.0, "e5m2": 57344.0}


def quantize(values: Floats, format: Format, importance: Floats | None = None) -> Matrix:
    """Quantizes [rows, columns]. `importance`, [columns], weighs each column's squared errors.

    Raises ValueError if a weight is not finite, or too large for the format.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        if format.scale is None:
            matrix = Matrix(format, values.astype(numpy_type(format.codes)))
        elif format.is_integer:
            matrix = _to_integers(values, format, format.scale, importance)
        else:
            matrix = _to_small_floats(values, format, format.scale)
        if not (np.abs(values).max() < _LARGEST_WEIGHT and matrix.is_finite()):
            raise ValueError(f"it holds values that are not finite, or too large for {format.name}")
    return matrix


def _to_small_floats(values: Floats, format: Format, scale: Field) -> Matrix:
    groups = _grouped(values, scale.group)
    scales = np.abs(groups).max(axis=2) / np.float32(_LARGEST_FLOATS[format.codes])
    codes = (groups * _reciprocal(scales)[:, :, None]).astype(numpy_type(format.codes))
    return Matrix(format, codes.reshape(len(values), -1)[:, : values.shape[1]], {"scale": scales})


def _to_integers(values: Floats, format: Format, scale: Field, importance: Floats | None) -> Matrix:
    groups = _grouped(values, scale.group)
    # llama.cpp's kernels negate bytes, so its files have no -128.
    lowest, highest = max(-format.middle, -127), format.middle - 1
    scales = _search(groups, importance, lowest, highest)
    if format.superscale is None:
        fields = {"scale": scales.astype(numpy_type(scale.type))}
        scales = fields["scale"].astype(np.float32)
    else:
        fields, scales = _in_two_levels(scales, SUPER_GROUP // scale.group)
    steps = groups * _reciprocal(scales)[:, :, None]
    np.clip(np.rint(steps, out=steps), lowest, highest, out=steps)
    steps += format.middle
    return Matrix(
        format, steps.astype(np.uint8).reshape(len(values), -1)[:, : values.shape[1]], fields
    )


def _search(groups: Floats, importance: Floats | None, lowest: int, highest: int) -> Floats:
    rows, count, size = groups.shape
    weights = _error_weights(groups, importance)
    scales = np.empty(rows * count, np.float32)
    arrays = groups.reshape(-1, size), weights.reshape(-1, size)
    _device().search_scales(*arrays, _targets(lowest, highest), lowest, highest, scales)
    return scales.reshape(rows, count)


def _error_weights(groups: Floats, importance: Floats | None) -> Floats:
    if importance is not None:
        return np.repeat(_grouped(importance[None], groups.shape[2]), len(groups), axis=0)
    # Plain squared error would clip the large weights, and models suffer more from that.
    squares: Floats = groups * groups
    squares += squares.mean(axis=(1, 2), keepdims=True)
    np.sqrt(squares, out=squares)
    return squares


def _targets(lowest: int, highest: int) -> Floats:
    """The codes to try for a group's largest weight, which lie around either end of the range."""
    reach = max(1.0, highest / 12)
    lower = lowest + reach * np.linspace(-1.2, 1.8, 16)
    upper = highest + reach * np.linspace(-1.0, 0.75, 8)
    return np.concatenate([[lowest], lower, upper]).astype(np.float32)


def _in_two_levels(scales: Floats, run: int) -> tuple[dict[str, NDArray[np.generic]], Floats]:
    """Stores scales as int8 times an f16 superscale for each `run`. Also returns the products."""
    runs = _grouped(scales, run)
    largest = np.take_along_axis(runs, np.abs(runs).argmax(axis=2, keepdims=True), axis=2)
    superscales = (largest / -128).astype(np.float16)
    multiples = np.clip(np.rint(runs * _reciprocal(superscales.astype(np.float32))), -128, 127)
    products = multiples * superscales.astype(np.float32)
    rows, count = scales.shape
    fields = {
        "scale": multiples.astype(np.int8).reshape(rows, -1)[:, :count],
        "superscale": superscales[:, :, 0],
    }
    return fields, products.reshape(rows, -1)[:, :count]


def _grouped(values: Floats, size: int) -> Floats:
    """Reshapes [rows, columns] to [rows, groups, size], padded with zeros."""
    if missing := -values.shape[1] % size:
        values = np.pad(values, ((0, 0), (0, missing)))
    return np.ascontiguousarray(values, np.float32).reshape(len(values), -1, size)


def _reciprocal(scales: Floats) -> Floats:
    inverses: Floats = np.divide(1, scales, out=np.zeros_like(scales), where=abs(scales) > 1e-30)
    return inverses


@cache
def _device() -> _native.Device:
    return _native.Device(_native.supported_instruction_sets()[-1], 1)
