"""Rewrites and analyses of a program, for back ends to use as they see fit."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.ir.ops import DType, Op, Program, RowSet, Shape, Value
from tokenmill.ir.ops.input import Input, inputs_of
from tokenmill.ir.ops.linear import Linear


def fuse_linears(program: Program, can_gate: Callable[[Linear], bool]) -> Program:
    """Folds each operation that can be the epilogue of the matrix product before it into that."""
    readers = Counter(value.source for op in program.ops for value in op.inputs())
    readers.update(value.source for value in program.outputs.values())
    fused: list[Op] = []
    for op in program.ops:
        previous = fused[-1] if fused else None
        if isinstance(previous, Linear) and readers[previous.out.source] == 1:
            both = op.fused_with(previous)
            if isinstance(both, Linear) and (both.gated == previous.gated or can_gate(previous)):
                fused[-1] = both
                continue
        fused.append(op)
    return replace(program, ops=tuple(fused))


def cut_points(program: Program) -> list[int]:
    """The indices of the operations before which `section_of` may cut, which lie between layers.

    The hidden state crosses a cut. So may values from before the first operation with state, such
    as inputs for every layer. Layers that share a cache are never parted.
    """
    last_reader = {v.source: index for index, op in enumerate(program.ops) for v in op.inputs()}
    last_user = {op.slot: index for index, op in enumerate(program.ops)}
    first_layer = next((index for index, op in enumerate(program.ops) if op.slot), 0)
    points, live, slots_end = [], set[int](), 0
    for index, op in enumerate(program.ops):
        is_float = all(value.dtype == "f32" for value in op.outputs())
        if not op.is_recomputed and not (index < first_layer and is_float):
            live.update(value.source for value in op.outputs())
        live = {source for source in live if last_reader.get(source, 0) > index}
        if op.slot is not None:
            slots_end = max(slots_end, last_user[op.slot])
        is_only_hidden_state = op.out.source in last_reader and live <= {op.out.source}
        if op.may_end_stage() and is_only_hidden_state and slots_end <= index:
            points.append(index + 1)
    return points


def crossing(program: Program, point: int) -> dict[str, Value]:
    """The values that operations before a cut hand to those after it, each with a name."""
    needed = {
        value.source for op in _with_recomputed(program, point, None) for value in op.inputs()
    }
    made = (value for op in program.ops[:point] if not op.is_recomputed for value in op.outputs())
    return {f"value {value.source}": value for value in made if value.source in needed}


def section_of(program: Program, start: int, stop: int) -> Program:
    """The operations between two cuts, as a program of their own.

    Its inputs are the values that cross the first cut. Its outputs are those of the whole program
    that it computes, and its own values that cross the second cut. Of the latter, the hidden state
    is also its "result".
    """
    own = _with_recomputed(program, start, stop)
    read = {value.source for op in own for value in op.inputs()}
    inputs = [
        Input(name, value.width, out=value)
        for name, value in crossing(program, start).items()
        if value.source in read
    ]
    made = {value.source for op in program.ops[start:stop] for value in op.outputs()}
    outputs = {"result": own[-1].out}
    for name, value in (*program.outputs.items(), *crossing(program, stop).items()):
        if value.source in made:
            outputs[name] = value
    return Program((*inputs, *own), outputs)


def _with_recomputed(program: Program, start: int, stop: int | None) -> list[Op]:
    """These operations, after the cheap earlier ones whose results they need."""
    operations = list(program.ops[start:stop])
    needed = {value.source for op in operations for value in op.inputs()}
    for op in reversed(program.ops[:start]):
        if op.is_recomputed and op.out.source in needed:
            operations.insert(0, op)
            needed.update(value.source for value in op.inputs())
    return operations


@dataclass(frozen=True)
class Buffer:
    index: int
    rows: RowSet
    width: int
    dtype: DType = "f32"


def assign_buffers(program: Program) -> dict[int, Buffer]:
    """Gives each result a buffer, by its source, and reuses those that nothing will read again.

    A named input shares its buffer with nothing, so that a back end may fill it before the run.
    """
    inputs = {value.source for value in inputs_of(program).values()}
    kept = inputs | {value.source for value in program.outputs.values()}
    last_reader = {value.source: op for op in program.ops for value in op.inputs()}
    assigned: dict[int, Buffer] = {}
    spare: defaultdict[Shape, list[Buffer]] = defaultdict(list)

    def take(value: Value) -> Buffer:
        if spare[value.shape] and value.source not in inputs:
            return spare[value.shape].pop()
        return Buffer(value.source, *value.shape)

    for op in program.ops:
        for value in op.outputs():
            assigned[value.source] = take(value)
        for source in sorted({value.source for value in op.inputs()} - kept):
            if last_reader[source] is op:
                buffer = assigned[source]
                spare[Shape(buffer.rows, buffer.width, buffer.dtype)].append(buffer)
    return assigned
