"""How each format of the KV cache rounds keys and values."""

import math

import numpy as np

from tokenmill.ir.arrays import F32
from tokenmill.ir.state import Q4_GROUP, CacheFormat

# native/kernels/attention_formats.h gives the reasons for these bounds.
_LARGEST_WORD, _LARGEST_NORM, _LARGEST_VALUE = 32767, 46000, 4095
# native/kernels/attention_q4.h describes the format.
_Q4_LEVELS = np.array([-127, -99, -78, -61, -46, -32, -20, -7, 5, 17, 30, 43, 57, 73, 91, 113])
_Q4_MULTIPLIER, _Q4_SEARCH = 30, 2


def as_cached(heads: F32, format: CacheFormat, value_part: int, other_size: int) -> F32:
    """Rounds heads of [..., size], of which the first `value_part` elements serve as a value.

    `other_size` is that of a key's value, or of a value's key.
    """
    match format:
        case "f16":
            return heads.astype(np.float16).astype(np.float32)
        case "q16":
            norm = np.linalg.norm(heads, axis=-1, keepdims=True)
            scale = np.maximum(norm / _LARGEST_NORM, _largest(heads) / _LARGEST_WORD)
            scale = np.maximum(scale, _largest(heads[..., :value_part]) / _LARGEST_VALUE)
            return np.asarray(np.rint(heads * _factor_of(scale)) * scale, np.float32)
        case "q8":
            largest = _largest(heads)
            codes = np.rint(heads * np.where(largest > 1e-30, 127 / largest, 0))
            return np.asarray(codes * (largest / 127), np.float32)
        case "q4":
            sizes = heads.shape[-1] | other_size
            block = sizes & -sizes
            return _rotated(_as_q4(_rotated(heads, block)), block)


def _largest(heads: F32) -> F32:
    return np.asarray(np.abs(heads).max(axis=-1, keepdims=True, initial=0))


def _factor_of(scale: F32) -> F32:
    return np.asarray(np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1e-35))


def _rotated(heads: F32, block: int) -> F32:
    """The orthonormal Walsh-Hadamard transform of each block, which is its own inverse."""
    result = heads * (np.float32(1) / np.sqrt(np.float32(block)))
    for step in range(int(math.log2(block))):
        first, second = result.reshape(-1, 2, 1 << step).swapaxes(0, 1)
        result = np.stack([first + second, first - second], axis=1)
    return np.asarray(result.reshape(heads.shape), np.float32)


def _as_q4(heads: F32) -> F32:
    size = heads.shape[-1]
    trial_scale = _largest(heads) / np.float32(127 * _Q4_MULTIPLIER)
    whole = np.rint(np.nan_to_num(heads * _factor_of(trial_scale))).astype(np.int64)
    whole = np.pad(whole.reshape(-1, size), [(0, 0), (0, -size % Q4_GROUP)])
    rounded = _nearest_levels(whole.reshape(-1, Q4_GROUP)).reshape(whole.shape)
    correction = (whole * whole).sum(axis=1) / np.maximum((whole * rounded).sum(axis=1), 1)
    corrected = (rounded * correction[:, None])[:, :size].reshape(heads.shape)
    return np.asarray(corrected * trial_scale, np.float32)


def _nearest_levels(groups: np.typing.NDArray[np.int64]) -> np.typing.NDArray[np.int64]:
    """Rounds each row to the levels, times the multiplier that leaves the least squared error."""
    signs = np.where(groups.max(axis=1) > -groups.min(axis=1), -1, 1)[:, None]
    fitting = -(-np.abs(groups).max(axis=1, keepdims=True) // 127)
    borders, trials = (_Q4_LEVELS[1:] + _Q4_LEVELS[:-1]) / 2, []
    for change in range(-_Q4_SEARCH, _Q4_SEARCH + 1):
        multipliers = signs * np.maximum(1, fitting + change)
        trials.append(_Q4_LEVELS[np.searchsorted(borders, groups / multipliers)] * multipliers)
    rounded = np.array(trials)
    best = ((rounded - groups) ** 2).sum(axis=2).argmin(axis=0)
    return np.asarray(rounded[best, np.arange(len(groups))])
