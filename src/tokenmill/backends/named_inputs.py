"""Fills in the named inputs that a batch may leave out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.ops import Program
from tokenmill.ir.ops.input import Input


def values_of(op: Input, batch: Batch) -> F32 | I32:
    if op.name in batch.inputs:
        return batch.inputs[op.name]
    if op.default == "positions":
        return batch.positions[:, None].repeat(op.width, axis=1)
    if op.default == "zeros":
        return np.zeros((len(batch.tokens), op.width), np.float32)
    raise ValueError(f"the batch needs the input {op.name!r}")


def optional_inputs(program: Program) -> list[Input]:
    return [op for op in program.ops if isinstance(op, Input) and op.default]


def with_default_inputs(batch: Batch, optional: Sequence[Input]) -> Batch:
    if not optional:
        return batch
    return replace(
        batch, inputs={**batch.inputs, **{op.name: values_of(op, batch) for op in optional}}
    )
