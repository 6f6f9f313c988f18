"""Lowers the operations around latent attention."""

from tokenmill.backends.wgpu.builder import OPERATIONS, Builder
from tokenmill.backends.wgpu.products import Product, multiply
from tokenmill.backends.wgpu.rows import concatenate, copy
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.grouped_linear import GroupedLinear


@OPERATIONS.runs(Concatenate)
def _concatenate(build: Builder, op: Concatenate) -> None:
    concatenate(build, op.out, op.a, op.b)


@OPERATIONS.runs(GroupedLinear)
def _grouped_linear(build: Builder, op: GroupedLinear) -> None:
    multiply(build, Product(op.out, op.x, build.storage.pieces(op.weight), parts=op.groups))
    if op.passed:
        copy(build, op.out, op.x, op.groups, op.passed)
