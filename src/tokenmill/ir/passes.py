"""Rewrites and analyses of a program, for back ends to use as they see fit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tokenmill.ir.ops import (
    Activate,
    Attention,
    Branches,
    Combine,
    Gate,
    Linear,
    Op,
    Program,
    RowSet,
    Value,
)


def weights_of(program: Program) -> Iterator[str | None]:
    """The names of the weights that a program reads, with None for those that it leaves out."""
    for op in program.ops:
        yield from (getattr(op, field, None) for field in ("table", "weight", "bias", "bonus"))
        if isinstance(op, Attention) and op.style.distance_bias:
            yield op.style.distance_bias.weight
        for branch in filter(None, op.programs) if isinstance(op, Branches) else ():
            yield from weights_of(branch)


def fuse_linears(program: Program, can_gate: Callable[[Linear], bool]) -> Program:
    """Fold an activation, a gate or an addition into the matrix product just before it."""
    readers = Counter(value.source for op in program.ops for value in op.inputs())
    readers.update(value.source for value in program.outputs)
    fused: list[Op] = []
    for op in program.ops:
        if isinstance(op, Branches):
            op = replace(
                op, programs=tuple(own and fuse_linears(own, can_gate) for own in op.programs)
            )
        previous = fused[-1] if fused else None
        merged = None
        if isinstance(previous, Linear) and readers[previous.out.source] == 1:
            merged = _merge(previous, op, can_gate)
        if merged is None:
            fused.append(op)
        else:
            fused[-1] = merged
    return replace(program, ops=tuple(fused))


def _merge(linear: Linear, op: Op, can_gate: Callable[[Linear], bool]) -> Linear | None:
    if linear.residual is not None:
        return None
    is_plain = linear.function == "identity" and not linear.gated
    if isinstance(op, Gate) and op.x == linear.out and is_plain and can_gate(linear):
        return replace(linear, out=op.out, function=op.function, gated=True)
    if isinstance(op, Activate) and op.x == linear.out and is_plain and op.before == op.after == 1:
        return replace(linear, out=op.out, function=op.function)
    if isinstance(op, Combine) and op.how == "add" and linear.out in (op.a, op.b):
        other = op.a if op.b == linear.out else op.b
        return (
            replace(linear, out=op.out, residual=other) if other.width == linear.out.width else None
        )
    return None


@dataclass(frozen=True)
class Buffer:
    index: int
    rows: RowSet
    width: int


def assign_buffers(program: Program) -> dict[int, Buffer]:
    """Give each operation's result a buffer, reusing those that nothing will read again."""
    last_reader: dict[int, Op] = {}
    for op in program.ops:
        for value in op.inputs():
            last_reader[value.source] = op
    for value in program.outputs:
        last_reader.pop(value.source, None)

    assigned: dict[int, Buffer] = {}
    spare: defaultdict[tuple[RowSet, int], list[Buffer]] = defaultdict(list)

    def take(value: Value) -> Buffer:
        same_shape = spare[value.rows, value.width]
        return same_shape.pop() if same_shape else Buffer(value.source, value.rows, value.width)

    for op in program.ops:
        assigned[op.out.source] = take(op.out)
        for source in sorted({value.source for value in op.inputs()}):
            if last_reader.get(source) is op:
                buffer = assigned[source]
                spare[buffer.rows, buffer.width].append(buffer)
    return assigned
