"""The operations around latent attention, in plain torch."""

import torch

from tokenmill.backends.torch.plain import OPERATIONS
from tokenmill.backends.torch.run import Run
from tokenmill.backends.torch.weights import dequantized
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.grouped_linear import GroupedLinear


@OPERATIONS.runs(Concatenate)
def _concatenate(run: Run, op: Concatenate) -> torch.Tensor:
    return torch.cat([run.read(op.a), run.read(op.b)], dim=1)


@OPERATIONS.runs(GroupedLinear)
def _grouped_linear(run: Run, op: GroupedLinear) -> torch.Tensor:
    matrices = dequantized(run.model.weights.matrices[op.weight]).unflatten(0, (op.groups, -1))
    groups = run.read(op.x).unflatten(1, (op.groups, -1))
    inputs, passed = groups.split([matrices.shape[2], op.passed], dim=2)
    products = torch.einsum("rgi,goi->rgo", inputs.to(matrices.dtype), matrices)
    return torch.cat([products.float(), passed], dim=2).flatten(1)
