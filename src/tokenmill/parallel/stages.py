"""Cuts a plan into pipeline stages, each of which has only its own weights and state.

A stage takes the hidden state as a named input and gives it as its result, so a back end runs a
stage like any other program.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.ops import Op, Program, Slot, Value
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.passes import crossing, section_of
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import LayerState, StateGroup

Span = tuple[int, int]
"""The operations of the main program from a start up to a stop."""


def stage_of(plan: ModelPlan, span: Span) -> ModelPlan:
    """All stages keep every state group, so that a batch's block tables serve each of them."""
    whole = plan.programs["main"]
    section = section_of(whole, *span)
    operations, state = _with_own_slots(section.ops, plan.state)
    outputs = dict(section.outputs)
    if not is_last(plan, span):
        # An executor gives a result only for output rows, so `with_every_row` asks for all.
        outputs["result"] = Value(whole.next_source, "outputs", section.result.width)
        operations.append(OutputRows(section.result, out=outputs["result"]))
        del outputs[hidden_state_name(plan, span)]
    programs = {**({} if span[0] else plan.programs), "main": Program(tuple(operations), outputs)}
    stage = replace(plan, programs=programs, state=state, vocabulary_size=section.result.width)
    return stage.without_unused_weights()


def hidden_state_name(plan: ModelPlan, span: Span) -> str:
    """The name by which later stages know the result of this one."""
    return next(reversed(crossing(plan.programs["main"], span[1])))


def is_last(plan: ModelPlan, span: Span) -> bool:
    return span[1] == len(plan.programs["main"].ops)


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
    slots: dict[Slot | None, Slot | None] = {None: None}
    for slot in dict.fromkeys(op.slot for op in operations if op.slot is not None):
        slots[slot] = Slot(slot.group, len(layers[slot.group]))
        layers[slot.group].append(state[slot.group].layers[slot.layer])
    renumbered = [replace(op, slot=slots[op.slot]) for op in operations]
    groups = (replace(group, layers=tuple(own)) for group, own in zip(state, layers, strict=True))
    return renumbered, tuple(groups)
