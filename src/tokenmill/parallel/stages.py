"""Cuts a plan into pipeline stages, each of which has only its own weights and state.

A cut lies after a residual addition, where the hidden state is all that later operations need. A
stage after the first takes that state as its batch's features, so any back end can run a stage.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program, Slot, Value
from tokenmill.ir.passes import weights_of
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import LayerState, StateGroup

Span = tuple[int, int]
"""The operations of the main program from a start up to a stop."""

# These read no other value and cost little, so each stage that needs one computes it itself.
_RECOMPUTED = (ops.Rotation, ops.Constant)


def cut_points(program: Program) -> list[int]:
    """The indices of the operations at which a further stage could begin."""
    last_reader = {
        value.source: index for index, op in enumerate(program.ops) for value in op.inputs()
    }
    points, live = [], set[int]()
    for index, op in enumerate(program.ops):
        if not isinstance(op, _RECOMPUTED):
            live.add(op.out.source)
        live = {source for source in live if last_reader.get(source, 0) > index}
        # No pass fuses an addition with what follows it, so a cut there changes no bit.
        is_residual = isinstance(op, ops.Combine) and op.how == "add" and op.out.rows == "tokens"
        if is_residual and live == {op.out.source}:
            points.append(index + 1)
    return points


def stage_of(plan: ModelPlan, span: Span) -> ModelPlan:
    """All stages keep every state group, so that a batch's page tables serve each of them."""
    (start, stop), whole = span, plan.programs["main"]
    own = whole.ops[start:stop]
    read = {value.source for op in own for value in op.inputs()}
    inputs: list[Op] = [ops.Embed(whole.ops[start - 1].out, None)] if start else []
    inputs += [
        op for op in whole.ops[:start] if isinstance(op, _RECOMPUTED) and op.out.source in read
    ]
    operations, state = _with_own_slots([*inputs, *own], plan.state)

    result = whole.result
    if not is_last(plan, span):
        hidden = own[-1].out
        result = Value(1 + max(op.out.source for op in whole.ops), "outputs", hidden.width)
        operations.append(ops.OutputRows(result, hidden))
    taps = tuple(whole.taps[index] for index in own_taps(plan, span))
    programs = {
        **({} if start else plan.programs),
        "main": Program(tuple(operations), result, taps),
    }
    used = {name for program in programs.values() for name in weights_of(program)}
    return replace(
        plan,
        programs=programs,
        weights={name: spec for name, spec in plan.weights.items() if name in used},
        state=state,
        vocabulary_size=result.width,
    )


def is_last(plan: ModelPlan, span: Span) -> bool:
    return span[1] == len(plan.programs["main"].ops)


def own_taps(plan: ModelPlan, span: Span) -> list[int]:
    """Which of the main program's taps the stage computes."""
    whole = plan.programs["main"]
    made = {op.out.source for op in whole.ops[slice(*span)]}
    return [index for index, tap in enumerate(whole.taps) if tap.source in made]


def stage_capacity(plan: ModelPlan, span: Span, capacity: Capacity) -> Capacity:
    return capacity if is_last(plan, span) else replace(capacity, out_rows=capacity.rows)


def with_every_row(batch: Batch) -> Batch:
    """For a stage before the last, whose result is the hidden state of every token."""
    return replace(batch, out_rows=np.arange(len(batch.tokens), dtype=np.int32))


def _with_own_slots(
    operations: Sequence[Op], state: Sequence[StateGroup]
) -> tuple[list[Op], tuple[StateGroup, ...]]:
    """Numbers the layers of each state group from 0, and drops those of other stages."""
    layers: list[list[LayerState]] = [[] for _ in state]
    renumbered = []
    for op in operations:
        if isinstance(op, ops.Attention | ops.Convolve | ops.Recurrence) and op.slot is not None:
            own = layers[op.slot.group]
            own.append(state[op.slot.group].layers[op.slot.layer])
            op = replace(op, slot=Slot(op.slot.group, len(own) - 1))
        renumbered.append(op)
    groups = (replace(group, layers=tuple(own)) for group, own in zip(state, layers, strict=True))
    return renumbered, tuple(groups)
