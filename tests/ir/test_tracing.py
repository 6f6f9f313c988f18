"""The checks of shapes, and what a new operation gets from declaring itself."""

from dataclasses import dataclass, replace

import pytest

from tokenmill import ModelLoadError
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.reference.backend import ReferenceBackend
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.ops import Op, ShapeError, Slot, Value
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router
from tokenmill.ir.passes import cut_points
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import RecurrentState, recurrent
from tokenmill.ir.tracer import Tracer
from tokenmill.ir.weights import WeightSpec, unstacked
from tokenmill.parallel.stages import stage_of

X, NARROW, IDS = Value(0, "tokens", 8), Value(0, "tokens", 2), Value(0, "tokens", 2, dtype="i32")
STYLE = AttentionStyle(4, 1.0)
FAULTS = {
    "one matrix of 2 columns": Linear(NARROW, "matrix"),
    "one matrix of 8 columns": Linear(X, "stack.{}"),
    "a vector of 3 values": Linear(X, "matrix", "vector"),
    "cannot add 2 and 8 columns": Combine("add", NARROW, X),
    "inputs differ in rows": Combine("add", X, replace(X, rows="outputs")),
    "b must be f32": Combine("add", NARROW, IDS),
    "groups of 3 do not divide 8": Norm(X, 3, 1e-5),
    "cannot rotate 8 values of a head of 4": Rope(X, X, 4),
    "the positions have 2 axes": Rotation((1.0,), 1.0, IDS, (2,)),
    "keys must have 4 columns": Attention(X, X, X, 1, STYLE),
    "values must have 6 columns": Attention(X, X, X, 2, replace(STYLE, value_size=3)),
    "needs queries and a slot": Attention(X, None, None, 2, STYLE),
    "but its slot holds": Attention(X, None, None, 2, replace(STYLE, window=5), slot=Slot(0, 0)),
    "tree needs a mask_input": Attention(X, X, X, 2, replace(STYLE, mask="tree")),
    "causal takes no mask_input": Attention(X, X, X, 2, STYLE, mask_input=IDS),
    "chunk needs a window": Attention(X, X, X, 2, replace(STYLE, mask="chunk")),
    "a vector of 24 values": Convolve(X, "vector", 3),
    "a strength or a bonus": Recurrence(X, X, X, X, 4, 4),
    "cannot choose 3 of 2 experts": Router(X, 3, groups=4),
    "3 groups do not divide 8": Router(X, 1, groups=3),
    "expert_ids must be i32": MoE(X, NARROW, NARROW, "stack.{}", "stack.{}"),
    "stacks of equally many": MoE(X, IDS, NARROW, "stack.{}", "matrix"),
    "rows for stack": MoE(X, IDS, NARROW, "stack.{}", "stack.{}"),
    "must lead from 8 to 2 columns": LoRA(X, NARROW, (("matrix", "matrix"),)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_does_not_fit_is_refused_while_tracing(fault):
    trace = Tracer()
    trace.weight({"vector": 8})
    trace.weight({"matrix": 3}, 8)
    trace.weight({"stack.{}": 3}, 8, members=2)
    trace.cache_slot(2, STYLE)
    with pytest.raises(ShapeError, match=fault):
        trace.emit(FAULTS[fault])


def test_a_stacks_members_have_the_names_of_their_tensors():
    stack = WeightSpec({"e.{}.gate": 3, "e.{}.up": 3}, 8, members=2)
    assert unstacked({stack.name: stack}) == {
        "e.0.gate+e.0.up": WeightSpec({"e.0.gate": 3, "e.0.up": 3}, 8),
        "e.1.gate+e.1.up": WeightSpec({"e.1.gate": 3, "e.1.up": 3}, 8),
    }


@dataclass(frozen=True)
class RunningSum(Op):
    x: Value

    def shapes(self, weights):
        return [self.x.shape]

    def state(self):
        return recurrent(2, 3, 4, self.x.width)


@pytest.fixture
def plan():
    trace = Tracer()
    x = trace.emit(Input("x", 16))
    for _ in range(2):
        x = trace.add(x, trace.emit(RunningSum(x)))
    return ModelPlan({"main": trace.program(trace.output_rows(x))}, {}, tuple(trace.state), 64, 16)


def test_a_new_operation_with_state_is_traced_and_cut(plan):
    assert cut_points(plan.programs["main"]) == [3, 5]
    assert stage_of(plan, (3, 6)).state[0].layers == (RecurrentState((2, 3, 4, 16)),)


@pytest.mark.parametrize("backend", [ReferenceBackend, CpuBackend])
def test_a_back_end_refuses_a_new_operation_by_name(plan, backend):
    with pytest.raises(ModelLoadError, match="cannot run the operation RunningSum"):
        backend().load(plan, None, Capacity(1, 1, (1,)))
