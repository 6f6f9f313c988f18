"""The operations' formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.batch import F32, I32
from tokenmill.ir import ops
from tokenmill.ir.state import CacheFormat

Floats = NDArray[Any]


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-x)))


_FUNCTIONS: dict[ops.Activation, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc, [float])(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "exp": np.exp,
    "softplus": lambda x: np.logaddexp(0, x),
}
COMBINATIONS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def activate(function: ops.Activation, x: F32) -> F32:
    return _FUNCTIONS[function](x.astype(np.float64)).astype(np.float32)


def gate(function: ops.Activation, x: F32) -> F32:
    gates, up = np.split(x, 2, axis=1)
    return np.asarray(activate(function, gates) * up, np.float32)


def softmax(scores: Floats) -> Floats:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def norm(op: ops.Norm, x: F32, weight: F32 | None, bias: F32 | None) -> F32:
    groups = x.reshape(-1, op.group)
    if op.centers:
        groups = groups - groups.mean(axis=1, keepdims=True)
    size = np.sqrt(np.mean(groups * groups, axis=1, keepdims=True) + op.epsilon)
    out = (groups / size).reshape(x.shape)
    if weight is not None:
        out = out * np.resize(weight, op.x.width)
    return np.asarray(out if bias is None else out + np.resize(bias, op.x.width), np.float32)


def rotation(positions: I32, frequencies: Sequence[float], scale: float) -> F32:
    # Models were trained with the angle rounded to float32.
    angles = np.outer(positions.astype(np.float32), np.array(frequencies, np.float32))
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * scale, np.float32)


def rope(op: ops.Rope, x: F32, rotation: F32) -> F32:
    heads = x.reshape(len(x), -1, op.head_size).copy()
    cosine, sine = np.split(rotation[:, None, :], 2, axis=2)
    places = np.arange(rotation.shape[1])
    a, b = (places[::2], places[1::2]) if op.pairs_neighbours else np.split(places, 2)
    first, second = heads[..., a], heads[..., b]
    heads[..., a], heads[..., b] = first * cosine - second * sine, second * cosine + first * sine
    return heads.reshape(x.shape)


def as_cached(heads: F32, format: CacheFormat) -> F32:
    if format == "f16":
        return heads.astype(np.float16).astype(np.float32)
    largest = np.abs(heads).max(axis=-1, keepdims=True)
    codes = np.rint(heads * np.where(largest > 1e-30, 127 / largest, 0))
    return np.asarray(codes * (largest / 127), np.float32)


def visible_places(style: ops.AttentionStyle, place: int, source: int, length: int) -> Floats:
    places = np.arange(length)
    if style.reach != "causal":
        return places if style.reach == "whole" else places[:source]
    is_near = (places > place - (style.window or length)) | (places < style.sinks)
    return np.flatnonzero((places >= source) & (places <= place) & is_near)


def attend(
    style: ops.AttentionStyle,
    query: F32,
    keys: F32,
    values: F32,
    distances: Floats,
    table: F32 | None,
) -> Floats:
    """One token's query as [head, value], and what it sees as [place, head, value]."""
    heads, kv_heads = len(query), keys.shape[1]
    shared = query.reshape(kv_heads, -1, style.head_size) * np.float32(style.scale)
    scores = (shared @ keys.transpose(1, 2, 0)).reshape(heads, -1)
    if style.softcap:
        scores = np.tanh(scores / style.softcap) * style.softcap
    if style.slopes:
        scores = scores + np.outer(style.slopes, distances)
    if style.distance_bias is not None and table is not None:
        buckets = np.array(style.distance_bias.buckets)
        own = buckets.take(distances + len(buckets) // 2, mode="clip")
        scores = scores + table.reshape(-1, heads)[own].T
    weights = softmax(scores).reshape(kv_heads, -1, len(distances))
    return np.asarray(weights @ values.transpose(1, 0, 2)).ravel()


def recur(op: ops.Recurrence, state: F32, inputs: Sequence[F32], gate: F32) -> Floats:
    """One token. `inputs` are its query, key, value and decay, and `gate` the bonus or strength."""
    heads = len(state)

    def by_key(vector: F32) -> Floats:
        key_heads = vector.reshape(-1, op.key_size, 1)
        return key_heads.repeat(heads // len(key_heads), axis=0)

    query, key, value = by_key(inputs[0]), by_key(inputs[1]), inputs[2].reshape(heads, 1, -1)
    if op.bonus is not None:
        seen = state + by_key(gate) * key * value
        state[:] = by_key(inputs[3]) * state + key * value
    else:
        state *= inputs[3][:, None, None]
        state += gate[:, None, None] * key * (value - (key * state).sum(axis=1, keepdims=True))
        seen = state
    return np.asarray((query * seen).sum(axis=1)).ravel()
