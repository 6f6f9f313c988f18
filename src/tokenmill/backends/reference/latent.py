"""The formulas of the operations around latent attention."""

import numpy as np

from tokenmill.backends.reference.formulas import OPERATIONS
from tokenmill.backends.reference.run import Array, Run
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.grouped_linear import GroupedLinear


@OPERATIONS.runs(Concatenate)
def _concatenate(run: Run, op: Concatenate) -> Array:
    return np.hstack([run.read(op.a), run.read(op.b)])


@OPERATIONS.runs(GroupedLinear)
def _grouped_linear(run: Run, op: GroupedLinear) -> Array:
    weight = run.weights[op.weight]
    inputs = weight.shape[1]
    groups = run.read(op.x).reshape(-1, op.groups, inputs + op.passed)
    matrices = weight.reshape(op.groups, -1, inputs)
    products = np.einsum("rgi,goi->rgo", groups[..., :inputs], matrices)
    return np.concatenate([products, groups[..., inputs:]], axis=2).reshape(-1, op.out.width)
