"""Lowers the operations that work on single values, or on groups within a row."""

from typing import get_args

import numpy as np

from tokenmill.backends.wgpu.builder import (
    ALL_PLACES,
    OPERATIONS,
    THREADS,
    WORK_A_READ,
    Builder,
    Launch,
    groups_for,
)
from tokenmill.backends.wgpu.shaders import choice
from tokenmill.ir.ops import Activation, Value
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.ir.ops.combine import Combination, Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.mean_rows import MeanRows
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*"}


def activate(
    build: Builder, out: Value, x: Value, function: Activation, before: float = 1, after: float = 1
) -> Value:
    return build.by_value(
        out,
        {"x": x},
        "activate(x(row, column) * own.before) * own.after",
        sources=["activation"],
        constants=choice("FUNCTION", get_args(Activation), function),
        numbers={"before": float(before), "after": float(after)},
    )


def gate(
    build: Builder,
    out: Value,
    x: Value,
    function: Activation,
    limit: float | None = None,
    up_offset: float = 0,
    parts: int = 1,
) -> Value:
    numbers = {"limit": float(limit or 0), "up_offset": float(up_offset)}
    constants = choice("FUNCTION", get_args(Activation), function)
    return build.by_value(
        out,
        {"x": x},
        sources=["activation", "gate"],
        constants={**constants, "HAS_LIMIT": limit is not None},
        numbers={**numbers, "size": out.width // parts},
    )


def combine(build: Builder, out: Value, how: Combination, a: Value, b: Value) -> Value:
    formula = f"a(row, column) {_SIGNS[how]} b(row, column / own.span)"
    return build.by_value(out, {"a": a, "b": b}, formula, numbers={"span": a.width // b.width})


def copy(build: Builder, out: Value, x: Value, parts: int = 1, count: int | None = None) -> None:
    """Copies the last `count` columns of each part of x, or all, to the end of that of `out`."""
    count = count or x.width // parts
    numbers = {"count": count, "x_step": x.width // parts, "out_step": out.width // parts}
    groups, work = (groups_for(count), parts), WORK_A_READ * count * parts
    build.add(Launch(["copy"], {"x": x}, {"out": out}, out.rows, groups, work, numbers=numbers))


def concatenate(build: Builder, out: Value, a: Value, b: Value) -> Value:
    for target, x in zip(out.split(a.width, b.width), (a, b), strict=True):
        copy(build, target, x)
    return out


def mix_streams(build: Builder, out: Value, x: Value, weights: Value | None, size: int) -> None:
    reads, inputs = {"x": x, "weights": weights}, x.width // size
    numbers = {"size": size, "inputs": inputs}
    build.by_value(out, reads, sources=["mix_streams"], numbers=numbers, terms=inputs)


def sum_groups(build: Builder, out: Value, x: Value, factors: Value | None = None) -> Value:
    launch = Launch(
        sources=["reduce", "sum_groups"],
        reads={"x": x, "factors": factors},
        writes={"out": out},
        rows=out.rows,
        groups=(out.width, 1),
        work=WORK_A_READ * max(x.width, THREADS * out.width),
        numbers={"size": x.width // out.width},
    )
    build.add(launch)
    return out


@OPERATIONS.runs(Input)
def _input(build: Builder, op: Input) -> None:
    """The executor fills its buffer."""


@OPERATIONS.runs(Constant)
def _constant(build: Builder, op: Constant) -> None:
    build.by_value(op.out, {"weight": build.storage.floats(op.weight)}, "weight(0, column)")


@OPERATIONS.runs(Activate)
def _activate(build: Builder, op: Activate) -> None:
    activate(build, op.out, op.x, op.function, op.before, op.after)


@OPERATIONS.runs(Gate, "limit")
def _gate(build: Builder, op: Gate) -> None:
    gate(build, op.out, op.x, op.function, op.limit)


@OPERATIONS.runs(Combine, "by_head")
def _combine(build: Builder, op: Combine) -> None:
    combine(build, op.out, op.how, op.a, op.b)


@OPERATIONS.runs(Clamp, "bounds")
def _clamp(build: Builder, op: Clamp) -> None:
    bounds = build.storage.floats(op.bounds)
    if op.limit is not None:
        bounds = build.storage.constant(np.array([-op.limit, op.limit], np.float32))
    formula = "at_most(at_least(x(row, column), bounds(0, 0)), bounds(0, 1))"
    build.by_value(op.out, {"x": op.x, "bounds": bounds}, formula)


@OPERATIONS.runs(Norm)
def _norm(build: Builder, op: Norm) -> None:
    weights = {"weight": build.storage.floats(op.weight), "bias": build.storage.floats(op.bias)}
    sizes = {f"{name}_size": array.width if array else 1 for name, array in weights.items()}
    launch = Launch(
        sources=["reduce", "norm"],
        reads={"x": op.x, **weights},
        writes={"out": op.out},
        rows=op.out.rows,
        groups=(op.x.width // op.group, 1),
        work=WORK_A_READ * op.x.width,
        constants={"CENTERS": op.centers},
        numbers={"size": op.group, "epsilon": float(op.epsilon), **sizes},
    )
    build.add(launch)


@OPERATIONS.runs(Rotation, "position_axes", "offset")
def _rotation(build: Builder, op: Rotation) -> None:
    reads = {
        "frequencies": build.storage.constant(np.array(op.frequencies, np.float32)),
        "positions": op.positions,
        "axes": build.storage.constant(np.array(op.axes, np.int32)) if op.axes else None,
    }
    numbers = {"scale": float(op.scale), "offset": op.offset}
    build.by_value(op.out, reads, sources=["wide", "rotation"], numbers=numbers)


@OPERATIONS.runs(PositionScale)
def _position_scale(build: Builder, op: PositionScale) -> None:
    periods = "(u32(of_token(POSITION, row)) + own.offset) / own.period"
    numbers = {"strength": float(op.strength), "offset": op.offset, "period": op.period}
    build.by_value(op.out, {}, f"1.0 + own.strength * log(f32(1 + {periods}))", numbers=numbers)


@OPERATIONS.runs(Rope, "offset")
def _rope(build: Builder, op: Rope) -> None:
    build.by_value(
        op.out,
        {"x": op.x, "rotation": op.rotation},
        sources=["rope"],
        constants={"PAIRS_NEIGHBOURS": op.pairs_neighbours},
        numbers={"head_size": op.head_size, "pairs": op.rotation.width // 2, "offset": op.offset},
    )


@OPERATIONS.runs(OutputRows, "span", "interleaves")
def _output_rows(build: Builder, op: OutputRows) -> None:
    if op.span > 1:
        build.end_stage()
    build.by_value(
        op.out,
        {"x": op.x},
        sources=["output_rows"],
        constants={"INTERLEAVES": op.interleaves},
        numbers={"span": op.span},
    )


@OPERATIONS.runs(MeanRows)
def _mean_rows(build: Builder, op: MeanRows) -> None:
    build.end_stage()
    build.by_value(op.out, {"x": op.x}, sources=["mean_rows"], most_places=ALL_PLACES)
