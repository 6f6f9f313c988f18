"""Lowers a plan to the plain data that the native runtime loads.

Each entry of `OPERATIONS` writes one instruction, whose fields a loader in native/ops/ reads.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.backends.cpu.packing import PANEL_ROWS
from tokenmill.backends.cpu.program_writer import ABSENT, ProgramWriter
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.backends.op_table import OpTable
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.ops import Op, Program
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.mean_rows import MeanRows
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router
from tokenmill.ir.passes import fuse_linears
from tokenmill.ir.plan import ModelPlan

OPERATIONS: OpTable[Callable[[ProgramWriter, Any], None]] = OpTable(__package__)


@dataclass(frozen=True)
class LoweredProgram:
    """What Python keeps of one program, to find its way in the native one."""

    optimized: Program
    buffer_of: Mapping[int, int]
    """The buffer of each `Value.source`."""

    @property
    def instructions(self) -> list[Op]:
        """The operation behind each instruction."""
        return [op for op in self.optimized.ops if not isinstance(op, Input)]


def lower(
    plan: ModelPlan, layouts: Sequence[WeightLayout], capacity: Capacity
) -> tuple[bytes, dict[str, LoweredProgram]]:
    """The bytes depend on the formats and places of the weights, but not on their values."""
    writer = ProgramWriter(layouts)
    for group, pages in zip(plan.state, capacity.pages, strict=True):
        writer.add_state(group, pages)
    programs = _write_programs(writer, plan, layouts, capacity)
    return writer.finish(), programs


def lower_for_package(plan: ModelPlan, layout: WeightLayout, cache_format: str) -> list[bytes]:
    """Records that are the same on every machine, and leave all sizes to the runtime."""
    writer = ProgramWriter([layout])
    for group in plan.state:
        writer.add_packaged_state(group, cache_format)
    _write_programs(writer, plan, [layout], None)
    return writer.records


def _write_programs(
    writer: ProgramWriter,
    plan: ModelPlan,
    layouts: Sequence[WeightLayout],
    capacity: Capacity | None,
) -> dict[str, LoweredProgram]:
    def parts_of(name: str) -> Sized:
        return next(layout.matrices[name] for layout in layouts if name in layout)

    programs = {}
    for name, traced in plan.programs.items():
        program = optimize(traced, parts_of)
        rows = () if capacity is None else capacity.rows_of(name, program)
        writer.begin_program(name, program, *rows)
        for op in program.ops:
            OPERATIONS.handler(op)(writer, op)
        programs[name] = LoweredProgram(program, writer.buffer_of)
    return programs


def optimize(program: Program, parts_of: Callable[[str], Sized]) -> Program:
    def can_gate(linear: Linear) -> bool:
        is_whole = len(parts_of(linear.weight)) == 1
        return is_whole and linear.bias is None and linear.out.width % PANEL_ROWS == 0

    return fuse_linears(program, can_gate)


@OPERATIONS.runs(Input)
def _input(writer: ProgramWriter, op: Input) -> None:
    """It needs no instruction, since the caller fills its buffer before a run."""


@OPERATIONS.runs(Embed, "stand_in")
def _embed(writer: ProgramWriter, op: Embed) -> None:
    table = None if op.table is None else writer.stack(op.table)
    writer.instruction(
        "embed", op, table=table, index=op.index, offset=op.offset, stand_in=op.stand_in
    )


@OPERATIONS.runs(Constant)
def _constant(writer: ProgramWriter, op: Constant) -> None:
    writer.instruction("constant", op, weight=writer.vector(op.weight))


@OPERATIONS.runs(Linear, "epilogue")
def _linear(writer: ProgramWriter, op: Linear) -> None:
    weight, bias = writer.stack(op.weight), writer.vector(op.bias)
    writer.instruction("linear", op, weight=weight, bias=bias, function=op.function, gated=op.gated)


@OPERATIONS.runs(Activate)
def _activate(writer: ProgramWriter, op: Activate) -> None:
    before, after = float(op.before), float(op.after)
    writer.instruction("activate", op, function=op.function, before=before, after=after)


@OPERATIONS.runs(Gate, "limit")
def _gate(writer: ProgramWriter, op: Gate) -> None:
    writer.instruction("gate", op, function=op.function, limit=op.limit and float(op.limit))


@OPERATIONS.runs(Clamp, "bounds")
def _clamp(writer: ProgramWriter, op: Clamp) -> None:
    writer.instruction(
        "clamp", op, limit=op.limit and float(op.limit), bounds=writer.vector(op.bounds)
    )


@OPERATIONS.runs(Combine, "by_head")
def _combine(writer: ProgramWriter, op: Combine) -> None:
    writer.instruction("combine", op, how=op.how)


@OPERATIONS.runs(Norm)
def _norm(writer: ProgramWriter, op: Norm) -> None:
    writer.instruction(
        "norm",
        op,
        weight=writer.vector(op.weight),
        bias=writer.vector(op.bias),
        group=op.group,
        epsilon=float(op.epsilon),
        centers=op.centers,
    )


@OPERATIONS.runs(Rotation, "position_axes", "offset")
def _rotation(writer: ProgramWriter, op: Rotation) -> None:
    frequencies = np.array(op.frequencies, np.float32)
    writer.instruction(
        "rotation",
        op,
        frequencies=frequencies,
        scale=float(op.scale),
        offset=float(op.offset) or None,
        axes=list(op.axes) or None,
    )


@OPERATIONS.runs(PositionScale)
def _position_scale(writer: ProgramWriter, op: PositionScale) -> None:
    strength = float(op.strength)
    writer.instruction("position_scale", op, period=op.period, strength=strength, offset=op.offset)


@OPERATIONS.runs(Rope, "offset")
def _rope(writer: ProgramWriter, op: Rope) -> None:
    writer.instruction(
        "rope", op, head_size=op.head_size, pairs_neighbours=op.pairs_neighbours, offset=op.offset
    )


@OPERATIONS.runs(
    Attention,
    "window",
    "sinks",
    "softcap",
    "slopes",
    "distance_bias",
    "no_cache",
    "store_only",
    "shared_cache",
    "output_rows",
    "bidirectional_mask",
    "bidirectional_window",
    "cross_mask",
    "chunk_mask",
    "windows_mask",
    "indices_mask",
    "spans_mask",
    "sink_logits",
    "value_size",
    "values_in_keys",
)
def _attention(writer: ProgramWriter, op: Attention) -> None:
    style, bias = op.style, op.style.distance_bias
    writer.instruction(
        "attention",
        op,
        head_size=style.head_size,
        value_size=style.out_size,
        values_in_keys=style.values_in_keys,
        has_records=style.has_records,
        temporary_format=None if op.is_cached else writer.temporary_cache_format,
        kv_heads=op.kv_heads,
        scale=float(style.scale),
        mask="bidirectional" if style.mask == "windows" else style.mask,
        has_windows=style.mask == "windows" or None,
        window=style.window or 0,
        sinks=style.sinks,
        softcap=float(style.softcap or 0),
        slopes=np.array(style.slopes, np.float32),
        sink_logits=writer.vector(style.sink_logits),
        distance_weight=None if bias is None else writer.vector(bias.weight),
        distance_buckets=None if bias is None else list(bias.buckets),
    )


@OPERATIONS.runs(Router, "sqrt_softplus", "expert_scales", "chosen")
def _router(writer: ProgramWriter, op: Router) -> None:
    writer.instruction(
        "router",
        op,
        expert_weights=op.expert_weights,
        scoring=op.scoring,
        bias=writer.vector(op.bias),
        groups=op.groups,
        top_groups=op.top_groups,
        group_top_k=op.group_top_k if op.groups > 1 else 1,
        normalizes=op.normalizes,
        epsilon=float(op.epsilon),
        expert_scales=writer.vector(op.expert_scales),
        scale=float(op.scale),
    )


@OPERATIONS.runs(MoE, "no_gate", "limit", "up_offset", "biases", "weighs_inputs")
def _moe(writer: ProgramWriter, op: MoE) -> None:
    writer.instruction(
        "moe",
        op,
        gate_up=writer.stack(op.gate_up),
        down=writer.stack(op.down),
        function=op.function,
        gated=op.gated,
        limit=op.limit and float(op.limit),
        up_offset=float(op.up_offset),
        gate_up_bias=writer.vector(op.gate_up_bias),
        down_bias=writer.vector(op.down_bias),
        weighs_inputs=op.weighs_inputs,
    )


@OPERATIONS.runs(LoRA)
def _lora(writer: ProgramWriter, op: LoRA) -> None:
    down = [ABSENT if pair is None else writer.stack(pair[0]) for pair in op.adapters]
    up = [ABSENT if pair is None else writer.stack(pair[1]) for pair in op.adapters]
    writer.instruction("lora", op, down=down, up=up)


@OPERATIONS.runs(OutputRows, "span", "interleaves")
def _output_rows(writer: ProgramWriter, op: OutputRows) -> None:
    writer.instruction("output_rows", op, interleaves=op.interleaves or None)


@OPERATIONS.runs(MeanRows)
def _mean_rows(writer: ProgramWriter, op: MeanRows) -> None:
    writer.instruction("mean_rows", op)


@OPERATIONS.runs(AllReduce)
def _all_reduce(writer: ProgramWriter, op: AllReduce) -> None:
    writer.instruction("all_reduce", op, root_only=op.root_only)


@OPERATIONS.runs(AllGather)
def _all_gather(writer: ProgramWriter, op: AllGather) -> None:
    writer.instruction("all_gather", op, edges=list(op.edges), root_only=op.root_only)
