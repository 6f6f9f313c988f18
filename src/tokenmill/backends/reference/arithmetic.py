"""The operations' formulas."""

from collections.abc import Sequence

import numpy as np

from tokenmill.contracts.batch import F32, I32
from tokenmill.ir.plan import CacheFormat


def swiglu(x: F32) -> F32:
    gate, up = np.split(x, 2, axis=1)
    return np.asarray(gate / (1 + np.exp(-gate)) * up, np.float32)


def rms_norm(x: F32, weight: F32, epsilon: float) -> F32:
    groups = x.reshape(-1, len(weight))
    size = np.sqrt(np.mean(groups * groups, axis=1, keepdims=True) + epsilon)
    return np.asarray(groups / size * weight, np.float32).reshape(x.shape)


def rotation(positions: I32, frequencies: Sequence[float], scale: float) -> F32:
    # Models were trained with the angle rounded to float32.
    angles = np.outer(positions.astype(np.float32), np.array(frequencies, np.float32))
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * scale, np.float32)


def rope(x: F32, rotation: F32) -> F32:
    first, second = np.split(x.reshape(len(x), -1, rotation.shape[1]), 2, axis=2)
    cosine, sine = np.split(rotation[:, None, :], 2, axis=2)
    halves = [first * cosine - second * sine, second * cosine + first * sine]
    return np.concatenate(halves, axis=2).reshape(x.shape)


def as_cached(heads: F32, format: CacheFormat) -> F32:
    if format == "f16":
        return heads.astype(np.float16).astype(np.float32)
    largest = np.abs(heads).max(axis=-1, keepdims=True)
    codes = np.rint(heads * np.where(largest > 1e-30, 127 / largest, 0))
    return np.asarray(codes * (largest / 127), np.float32)


def causal_attention(queries: F32, keys: F32, values: F32) -> F32:
    """All are [token, head, value], and the queries belong to the last tokens."""
    kv_heads, head_size = keys.shape[1:]
    out = np.empty_like(queries)
    for row, query in enumerate(queries):
        visible = len(keys) - len(queries) + row + 1
        scores = query.reshape(kv_heads, -1, head_size) @ keys[:visible].transpose(1, 2, 0)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        out[row] = (weights @ values[:visible].transpose(1, 0, 2)).reshape(query.shape)
    return out
