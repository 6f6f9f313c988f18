"""Kernels that treat each row alone: norms, activations and sums."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.inputs import Inputs
from tokenmill.ir.ops import Activation
from tokenmill.ir.ops.norm import Norm

_COLUMNS_AT_ONCE = 1024


def norm(
    op: Norm,
    x: torch.Tensor,
    added: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    kind: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The norm of x + added, and that sum if there is an `added`."""
    out = x.new_empty(x.shape, dtype=kind)
    total = None if added is None else x.new_empty(x.shape, dtype=torch.float32)
    lanes = triton.next_power_of_2(op.group)
    if len(x):
        _norm[(len(x), x.shape[1] // op.group)](
            x,
            added,
            weight,
            bias,
            out,
            total,
            x.stride(0),
            0 if added is None else added.stride(0),
            op.epsilon,
            WIDTH=x.shape[1],
            WEIGHTS=1 if weight is None else len(weight),
            BIASES=1 if bias is None else len(bias),
            GROUP=op.group,
            CENTERS=op.centers,
            LANES=lanes,
            num_warps=min(16, max(1, lanes // 512)),
        )
    return out, total


@triton.jit
def _norm(
    x: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x_stride: int,
    added_stride: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BIASES: tl.constexpr,
    GROUP: tl.constexpr,
    CENTERS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, exists = tl.program_id(0).to(tl.int64), tl.arange(0, LANES) < GROUP
    columns = tl.program_id(1) * GROUP + tl.arange(0, LANES)
    values = tl.load(x + row * x_stride + columns, exists, 0.0).to(tl.float32)
    if added is not None:
        values += tl.load(added + row * added_stride + columns, exists, 0.0).to(tl.float32)
        tl.store(total + row * WIDTH + columns, values, exists)
    if CENTERS:
        values = tl.where(exists, values - tl.sum(values) / GROUP, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / GROUP + epsilon)
    if weight is not None:
        values *= tl.load(weight + columns % WEIGHTS, exists)
    if bias is not None:
        values += tl.load(bias + columns % BIASES, exists)
    tl.store(out + row * WIDTH + columns, values, exists)


def activate(
    x: torch.Tensor,
    function: Activation,
    kind: torch.dtype,
    *,
    is_gated: bool = False,
    row_factors: torch.Tensor | None = None,
    before: float = 1.0,
    after: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> torch.Tensor:
    """function(x * before) * after. If it is gated, the second half of x multiplies that."""
    width = x.shape[1] // 2 if is_gated else x.shape[1]
    out = x.new_empty((len(x), width), dtype=kind)
    if len(x):
        _activate[(len(x), triton.cdiv(width, _COLUMNS_AT_ONCE))](
            x,
            row_factors,
            out,
            x.stride(0),
            float(before),
            float(after),
            WIDTH=width,
            FUNCTION=function,
            IS_GATED=is_gated,
            LIMIT=limit,
            UP_OFFSET=up_offset,
            LANES=_COLUMNS_AT_ONCE,
        )
    return out


@triton.jit
def _activate(
    x: tl.tensor,
    row_factors: tl.tensor,
    out: tl.tensor,
    stride: int,
    before: float,
    after: float,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    IS_GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    if row_factors is not None:
        before *= tl.load(row_factors + row)
    values = tl.load(x + row * stride + columns, columns < WIDTH, 0.0).to(tl.float32) * before
    if LIMIT is not None:
        values = tl.where(values > LIMIT, LIMIT, values)
    values = activated(values, FUNCTION) * after
    if IS_GATED:
        up = tl.load(x + row * stride + WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        up *= before
        if LIMIT is not None:
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        values *= up + UP_OFFSET
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def activated(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Series stand in where a difference from 1 would lose the digits."""
    if FUNCTION == "silu":
        x *= _sigmoid(x)
    elif FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z.
        x *= _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "quick_gelu":
        x *= _sigmoid(1.702 * x)
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu_squared":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "tanh":
        square = tl.minimum(x * x, 1.0)
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        x = tl.where(square < 0.04, series, 2 * _sigmoid(2 * x) - 1)
    elif FUNCTION == "sigmoid":
        x = _sigmoid(x)
    elif FUNCTION == "exp":
        x = tl.exp(x)
    elif FUNCTION == "softplus":
        small = tl.exp(-tl.abs(x))
        ratio = small / (2 + small)  # log(1 + small) is 2 atanh(ratio).
        series = 2 * ratio * (1 + ratio * ratio * (1 / 3 + ratio * ratio / 5))
        x = tl.where(x < 0, 0.0, x) + tl.where(small < 0.2, series, tl.log(1 + small))
    else:
        tl.static_assert(FUNCTION == "identity")
    return x


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


def sum_parts(parts: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """Sums [row, part, column] over the parts, in their order. weights: [row, part]."""
    rows, count, width = parts.shape
    out = parts.new_empty((rows, width))
    if rows:
        _sum_parts[(rows, triton.cdiv(width, _COLUMNS_AT_ONCE))](
            parts,
            weights,
            out,
            parts.stride(0) // width,
            parts.stride(1) // width,
            COUNT=count,
            WIDTH=width,
            LANES=_COLUMNS_AT_ONCE,
        )
    return out


@triton.jit(do_not_specialize=["row_step", "part_step"])
def _sum_parts(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    row_step: int,
    part_step: int,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for index in tl.static_range(COUNT):
        own = parts + (row * row_step + index * part_step) * WIDTH
        part = tl.load(own + columns, columns < WIDTH, 0.0)
        if weights is not None:
            part *= tl.load(weights + row * COUNT + index)
        total += part
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)


def sum_groups(x: torch.Tensor, group: int) -> torch.Tensor:
    out = x.new_empty((len(x), x.shape[1] // group), dtype=torch.float32)
    if len(x):
        lanes = triton.next_power_of_2(group)
        _sum_groups[out.shape](x, out, x.stride(0), GROUP=group, LANES=lanes, num_warps=1)
    return out


@triton.jit
def _sum_groups(
    x: tl.tensor, out: tl.tensor, stride: int, GROUP: tl.constexpr, LANES: tl.constexpr
) -> None:
    row, group, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    values = tl.load(x + row * stride + group * GROUP + lanes, lanes < GROUP, 0.0)
    tl.store(out + row * tl.num_programs(1) + group, tl.sum(values.to(tl.float32)))


def mean_rows(x: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    arrays = inputs.arrays
    out = x.new_empty((len(arrays["out_rows"]), x.shape[1]), dtype=torch.float32)
    if len(out):
        _mean_rows[(len(out), triton.cdiv(x.shape[1], 128))](
            x,
            arrays["out_rows"],
            arrays["sequences"],
            arrays["row_starts"],
            out,
            x.stride(0),
            WIDTH=x.shape[1],
            ROWS=32,
            LANES=128,
        )
    return out


@triton.jit(do_not_specialize=["out_rows", "sequences", "row_starts"])
def _mean_rows(
    x: tl.tensor,
    out_rows: tl.tensor,
    sequences: tl.tensor,
    row_starts: tl.tensor,
    out: tl.tensor,
    stride: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    own, columns = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    start = tl.load(out_rows + own)
    stop = tl.load(row_starts + tl.load(sequences + start) + 1)
    following = tl.load(out_rows + own + 1, own + 1 < tl.num_programs(0), 0)
    stop = tl.where(following > start, tl.minimum(stop, following), stop)
    total = tl.zeros((ROWS, LANES), tl.float32)
    for first in range(start, stop, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        exists = (rows < stop) & (columns < WIDTH)[None, :]
        total += tl.load(x + rows * stride + columns[None, :], exists, 0.0).to(tl.float32)
    mean = tl.sum(total, 0) / tl.maximum(stop - start, 1)
    tl.store(out + own.to(tl.int64) * WIDTH + columns, mean, columns < WIDTH)
