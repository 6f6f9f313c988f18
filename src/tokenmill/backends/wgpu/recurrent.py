"""Lowers convolutions and recurrences, which are built on scan.wgsl."""

from collections.abc import Mapping, Sequence
from typing import get_args

from tokenmill.backends.wgpu.builder import (
    OPERATIONS,
    THREADS,
    WORK_A_READ,
    Builder,
    Launch,
    Numbers,
    Operand,
    groups_for,
)
from tokenmill.backends.wgpu.rows import concatenate, sum_groups
from tokenmill.backends.wgpu.shaders import choice
from tokenmill.ir.ops import Op, Value
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence, Rule
from tokenmill.ir.ops.sum_groups import SumGroups

_THREADS_A_COLUMN = 4
# A token waits for the one before it, so a scan is slow even where it leaves the device idle.
_LEAST_SCAN_GROUPS = 256


def scan(
    build: Builder,
    op: Op,
    out: Value,
    sources: Sequence[str],
    reads: Mapping[str, Operand],
    groups: tuple[int, int],
    constants: Mapping[str, int | bool],
    numbers: Numbers,
) -> None:
    assert op.slot is not None
    threads = THREADS * max(_LEAST_SCAN_GROUPS, groups[0] * groups[1])
    launch = Launch(
        sources=["scan", *sources],
        reads=reads,
        writes={"out": out, "state": build.pages(op.slot, "f32")},
        rows="tokens",
        groups=groups,
        work=WORK_A_READ * threads * constants["CELLS"],
        constants=constants,
        numbers={"state_group": op.slot.group, "width": out.width, **numbers},
    )
    build.add(launch)


@OPERATIONS.runs(Convolve)
def _convolve(build: Builder, op: Convolve) -> None:
    floats = build.storage.floats
    reads = {"x": op.x, "weight": floats(op.weight), "bias": floats(op.bias)}
    constants = {"CELLS": (op.taps - 1) * op.dilation, "TAPS": op.taps}
    scan(build, op, op.out, ["convolve"], reads, (groups_for(op.x.width), 1), constants, {})


@OPERATIONS.runs(Recurrence)
def _recurrence(build: Builder, op: Recurrence) -> None:
    """RWKV-7 and Mamba-2 have one operand more than a kernel may bind."""
    strength, bonus, out = op.strength, build.storage.floats(op.bonus), op.out
    if op.strength and op.removal:
        both = build.temporary("tokens", 2 * op.keys.width)
        strength = concatenate(build, both, op.strength, op.removal)
    if op.rule == "mamba2":
        out = build.temporary("tokens", op.out.width)
    reads = {
        "queries": op.queries,
        "keys": op.keys,
        "values": op.values,
        "decay": op.decay,
        "strength": strength,
        "bonus": bonus if op.rule == "rwkv6" else None,
    }
    constants = {
        **choice("RULE", get_args(Rule), op.rule),
        "KEY_SIZE": op.key_size,
        "CELLS": groups_for(op.key_size, _THREADS_A_COLUMN),
    }
    numbers = {
        "value_size": op.value_size,
        "keys": op.keys.width,
        "heads_a_group": op.value_heads // op.key_heads,
    }
    groups = groups_for(op.value_size, THREADS // _THREADS_A_COLUMN), op.value_heads
    scan(build, op, out, ["recurrence"], reads, groups, constants, numbers)
    if op.rule == "mamba2":
        build.by_value(
            op.out,
            {"x": out, "bonus": bonus, "values": op.values},
            "x(row, column) + bonus(0, column / own.value_size) * values(row, column)",
            numbers={"value_size": op.value_size},
        )


@OPERATIONS.runs(SumGroups)
def _sum_groups(build: Builder, op: SumGroups) -> None:
    sum_groups(build, op.out, op.x)
