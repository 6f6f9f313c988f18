"""Lowers convolutions and recurrences, which native/ops/recurrent.cpp runs."""

from tokenmill.backends.cpu.lowering import OPERATIONS
from tokenmill.backends.cpu.program_writer import ProgramWriter
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.sum_groups import SumGroups


@OPERATIONS.runs(Convolve)
def _convolve(writer: ProgramWriter, op: Convolve) -> None:
    weight, bias = writer.vector(op.weight), writer.vector(op.bias)
    writer.instruction("convolve", op, weight=weight, bias=bias, taps=op.taps, dilation=op.dilation)


@OPERATIONS.runs(Recurrence)
def _recurrence(writer: ProgramWriter, op: Recurrence) -> None:
    bonus = writer.vector(op.bonus)
    writer.instruction(
        "recurrence", op, rule=op.rule, key_size=op.key_size, value_size=op.value_size, bonus=bonus
    )


@OPERATIONS.runs(SumGroups)
def _sum_groups(writer: ProgramWriter, op: SumGroups) -> None:
    writer.instruction("sum_groups", op)
