"""Runs single mixtures of experts for a model whose other operations are on a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.ops import Op, Program, Value
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.moe import MoE

EXPERTS_PROGRAM = "experts"


def experts_program(mixtures: Sequence[MoE]) -> Program:
    """The mixtures in a row, to be run one at a time.

    Each reads the result of the one before, only so that all layers share two buffers.
    """
    sources, inputs = count(), dict[tuple[str, int], Input]()

    def input_for(name: str, like: Value) -> Value:
        if (key := (name, like.width)) not in inputs:
            out = Value(next(sources), "tokens", like.width, dtype=like.dtype)
            inputs[key] = Input(f"{name} {like.width}", like.width, like.dtype, out=out)
        return inputs[key].out

    chain: list[Op] = []
    for op in mixtures:
        follows = chain and chain[-1].out.width == op.x.width
        own = replace(
            op,
            x=chain[-1].out if follows else input_for("x", op.x),
            expert_ids=input_for("ids", op.expert_ids),
            expert_weights=input_for("weights", op.expert_weights),
            out=Value(next(sources), "tokens", op.out.width),
        )
        chain.append(own)
    return Program((*inputs.values(), *chain), {"result": chain[-1].out})


class CpuExperts:
    """A `RunExperts`, on an executor that has loaded the `experts_program` of these mixtures."""

    def __init__(self, executor: CpuExecutor, mixtures: Sequence[MoE]) -> None:
        self._executor = executor
        self._indices = {op.gate_up: index for index, op in enumerate(mixtures)}

    def __call__(self, op: MoE, x: F32, expert_ids: I32, expert_weights: F32) -> F32:
        operands = {"x": x, "expert_ids": expert_ids, "expert_weights": expert_weights}
        return self._executor.run_instruction(EXPERTS_PROGRAM, self._indices[op.gate_up], operands)
