"""Lowers the operations around latent attention."""

from tokenmill.backends.cpu.lowering import OPERATIONS
from tokenmill.backends.cpu.program_writer import ProgramWriter
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.grouped_linear import GroupedLinear


@OPERATIONS.runs(Concatenate)
def _concatenate(writer: ProgramWriter, op: Concatenate) -> None:
    writer.instruction("concatenate", op)


@OPERATIONS.runs(GroupedLinear)
def _grouped_linear(writer: ProgramWriter, op: GroupedLinear) -> None:
    weight = writer.stack(op.weight)
    writer.instruction("grouped_linear", op, weight=weight, groups=op.groups, passed=op.passed)
