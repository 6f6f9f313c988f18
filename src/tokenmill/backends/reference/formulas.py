"""The meaning of every operation, in NumPy. The other back ends are tested against these."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenmill.backends.named_inputs import values_of
from tokenmill.backends.op_table import OpTable
from tokenmill.backends.reference import attention
from tokenmill.backends.reference.run import Array, Run, softmax
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops import NUMPY_TYPES, Activation, Program
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.mean_rows import MeanRows, mean_spans
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router

OPERATIONS: OpTable[Callable[[Run, Any], Array | tuple[Array, ...]]] = OpTable(__package__)
OPERATIONS.runs(Attention, *attention.OPTIONS)(attention.attention)


def run_program(run: Run, program: Program) -> None:
    for op in program.ops:
        made = OPERATIONS.handler(op)(run, op)
        arrays = made if isinstance(made, tuple) else (made,)
        for value, array in zip(op.outputs(), arrays, strict=True):
            run.results[value.source] = np.asarray(array, NUMPY_TYPES[value.dtype])


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


_FUNCTIONS: dict[Activation, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc, [float])(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "exp": np.exp,
    "softplus": lambda x: np.logaddexp(0, x),
}
_COMBINATIONS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def _activated(function: Activation, x: Array) -> F32:
    return _FUNCTIONS[function](x.astype(np.float64)).astype(np.float32)


def _gated(
    function: Activation, x: Array, limit: float | None = None, up_offset: float = 0
) -> Array:
    gates, up = np.split(x, 2, axis=-1)
    if limit is not None:
        gates, up = np.minimum(gates, limit), np.clip(up, -limit, limit)
    return np.asarray(_activated(function, gates) * (up + up_offset))


@OPERATIONS.runs(Input)
def _input(run: Run, op: Input) -> Array:
    return values_of(op, run.batch)


@OPERATIONS.runs(Embed, "stand_in")
def _embed(run: Run, op: Embed) -> Array:
    given = getattr(run.batch, op.index)
    ids = np.zeros_like(run.batch.tokens) if given is None else given
    if op.stand_in is not None:
        ids = np.where(ids < 0, op.stand_in, ids)
    out = np.empty((len(ids), op.out.width), np.float32)
    if op.table is not None:
        out[ids >= 0] = run.weights[op.table][ids[ids >= 0] + op.offset]
    if run.batch.features is not None and (ids < 0).any():
        out[ids < 0] = run.batch.features[-1 - ids[ids < 0]]
    return out


@OPERATIONS.runs(Constant)
def _constant(run: Run, op: Constant) -> Array:
    rows = run.batch.tokens if op.rows == "tokens" else run.batch.out_rows
    return np.tile(run.weights[op.weight], (len(rows), 1))


@OPERATIONS.runs(Linear, "epilogue")
def _linear(run: Run, op: Linear) -> Array:
    out = run.read(op.x) @ run.weights[op.weight].T
    if op.bias is not None:
        out += run.weights[op.bias]
    out = (_gated if op.gated else _activated)(op.function, out)
    return out if op.residual is None else out + run.read(op.residual)


@OPERATIONS.runs(Activate)
def _activate(run: Run, op: Activate) -> Array:
    return _activated(op.function, run.read(op.x) * np.float32(op.before)) * op.after


@OPERATIONS.runs(Gate, "limit")
def _gate(run: Run, op: Gate) -> Array:
    return _gated(op.function, run.read(op.x), op.limit)


@OPERATIONS.runs(Clamp, "bounds")
def _clamp(run: Run, op: Clamp) -> Array:
    if op.limit is None:
        low, high = run.weights[str(op.bounds)]
        return np.asarray(np.clip(run.read(op.x), low, high))
    return np.clip(run.read(op.x), -op.limit, op.limit)


@OPERATIONS.runs(Combine, "by_head")
def _combine(run: Run, op: Combine) -> Array:
    b = np.repeat(run.read(op.b), op.span, axis=1)
    return np.asarray(_COMBINATIONS[op.how](run.read(op.a), b))


@OPERATIONS.runs(Norm)
def _norm(run: Run, op: Norm) -> Array:
    groups = run.read(op.x).reshape(-1, op.group)
    if op.centers:
        groups = groups - groups.mean(axis=1, keepdims=True)
    size = np.sqrt(np.mean(groups * groups, axis=1, keepdims=True) + op.epsilon)
    out: Array = (groups / size).reshape(-1, op.x.width)
    if op.weight is not None:
        out = out * np.resize(run.weights[op.weight], op.x.width)
    if op.bias is not None:
        out = out + np.resize(run.weights[op.bias], op.x.width)
    return out


def cosines_and_sines(op: Rotation, positions: Array) -> F32:
    """positions: [tokens, 1], or [tokens, frequencies] where each frequency has its own."""
    # Models were trained with the angle rounded to float32.
    angles = (positions + op.offset).astype(np.float32) * np.array(op.frequencies, np.float32)
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * op.scale, np.float32)


@OPERATIONS.runs(Rotation, "position_axes", "offset")
def _rotation(run: Run, op: Rotation) -> Array:
    if op.positions is None:
        return cosines_and_sines(op, run.batch.positions[:, None])
    return cosines_and_sines(op, run.read(op.positions)[:, op.axes])


def position_scales(op: PositionScale, positions: Array) -> F32:
    """From [tokens] to [tokens, 1]."""
    periods = (positions[:, None].astype(np.int64) + op.offset) // op.period
    return np.asarray(1 + op.strength * np.log1p(periods), np.float32)


@OPERATIONS.runs(PositionScale)
def _position_scale(run: Run, op: PositionScale) -> Array:
    return position_scales(op, run.batch.positions)


@OPERATIONS.runs(Rope, "offset")
def _rope(run: Run, op: Rope) -> Array:
    heads = run.read(op.x).reshape(-1, op.x.width // op.head_size, op.head_size).copy()
    cosine, sine = np.split(run.read(op.rotation)[:, None, :], 2, axis=2)
    turned = op.offset + np.arange(op.rotation.width)
    a, b = (turned[::2], turned[1::2]) if op.pairs_neighbours else np.split(turned, 2)
    first, second = heads[..., a], heads[..., b]
    heads[..., a], heads[..., b] = first * cosine - second * sine, second * cosine + first * sine
    return heads.reshape(-1, op.x.width)


def _best_first(scores: Array) -> Array:
    """Each row's indices by falling score. Of equal scores, the lower index comes first."""
    return np.argsort(-scores, axis=-1, kind="stable")


@OPERATIONS.runs(Router, "sqrt_softplus", "expert_scales", "chosen")
def _router(run: Run, op: Router) -> tuple[Array, Array]:
    logits = run.read(op.logits)
    if op.scoring == "sqrt_softplus":
        scores = np.sqrt(_activated("softplus", logits))
    else:
        scores = softmax(logits) if op.scoring == "softmax" else sigmoid(logits)
    choices = scores if op.bias is None else scores + run.weights[op.bias]
    if op.groups > 1:
        grouped = choices.reshape(-1, op.groups, op.logits.width // op.groups).copy()
        group_scores = np.sort(grouped, axis=2)[..., -op.group_top_k :].sum(axis=2)
        dropped = _best_first(group_scores)[:, op.top_groups :]
        grouped[np.arange(len(logits))[:, None], dropped] = -np.inf
        choices = grouped.reshape(logits.shape)
    ids = _best_first(choices)[:, : op.top_k]
    if op.chosen is not None:
        ids = run.read(op.chosen).astype(ids.dtype)
    weights = np.take_along_axis(scores, ids, axis=1)
    if op.normalizes:
        weights = weights / (weights.sum(axis=1, keepdims=True) + op.epsilon)
    if op.expert_scales is not None:
        weights = weights * run.weights[op.expert_scales][ids]
    return ids, weights * op.scale


@OPERATIONS.runs(MoE, "no_gate", "limit", "up_offset", "biases", "weighs_inputs")
def _moe(run: Run, op: MoE) -> Array:
    x, ids, weights = run.read(op.x), run.read(op.expert_ids), run.read(op.expert_weights)
    out = np.zeros((len(x), op.out.width), np.float32)

    def project(stack: str, bias: str | None, expert: int, inputs: Array) -> Array:
        product = run.weights[stack][expert] @ inputs
        return np.asarray(product if bias is None else product + run.weights[bias][expert])

    for (row, choice), expert in np.ndenumerate(ids):
        before, after = (weights[row, choice], 1) if op.weighs_inputs else (1, weights[row, choice])
        inner = project(op.gate_up, op.gate_up_bias, expert, before * x[row])
        if op.gated:
            inner = _gated(op.function, inner, op.limit, op.up_offset)
        else:
            inner = _activated(op.function, inner)
        out[row] += after * project(op.down, op.down_bias, expert, inner)
    return out


@OPERATIONS.runs(LoRA)
def _lora(run: Run, op: LoRA) -> Array:
    out, adapters = run.read(op.base).copy(), run.batch.adapters
    if adapters is None:
        return out
    for row, adapter in enumerate(
        adapters if op.x.rows == "tokens" else adapters[run.batch.out_rows]
    ):
        if adapter >= 0 and (pair := op.adapters[adapter]):
            down, up = (run.weights[name] for name in pair)
            out[row] += up @ (down @ run.read(op.x)[row])
    return out


@OPERATIONS.runs(OutputRows, "span", "interleaves")
def _output_rows(run: Run, op: OutputRows) -> Array:
    rows = run.batch.out_rows[:, None] + np.arange(op.span)
    taken = run.read(op.x).take(rows, axis=0)
    return (taken.swapaxes(1, 2) if op.interleaves else taken).reshape(-1, op.out.width)


@OPERATIONS.runs(MeanRows)
def _mean_rows(run: Run, op: MeanRows) -> Array:
    spans = mean_spans(run.batch.out_rows, run.batch.row_starts)
    return np.array([run.read(op.x)[rows].mean(axis=0) for rows in spans])
