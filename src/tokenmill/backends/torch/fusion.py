"""Which operations of a program the Triton kernels take, and which they do together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program
from tokenmill.ir.state import StateGroup

_LARGEST_HEAD = 256
WIDEST_NORM = 16384


@dataclass
class Fusions:
    """All are keyed by the source of an operation's result."""

    attentions: dict[int, tuple[ops.Rope, ops.Rope] | None] = field(default_factory=dict)
    """Those that the kernel takes, with the rotations of queries and keys that it does too."""
    sums: dict[int, ops.Combine] = field(default_factory=dict)
    """The addition that a norm does first."""
    absorbed: set[int] = field(default_factory=set)
    feeds: dict[int, str] = field(default_factory=dict)
    """Values that one product alone reads, which may be held in the type that it wants."""


def fusions_of(program: Program, state: Sequence[StateGroup]) -> Fusions:
    makers = {op.out.source: op for op in program.ops}
    readers: defaultdict[int, list[Op | None]] = defaultdict(list)
    for op in program.ops:
        for value in op.inputs():
            readers[value.source].append(op)
    for value in program.outputs:
        readers[value.source].append(None)

    found = Fusions()
    for op in program.ops:
        first, *others = readers[op.out.source] or [None]
        if isinstance(first, ops.Linear) and not others:
            found.feeds[op.out.source] = first.weight
        is_sum = isinstance(op, ops.Combine) and op.how == "add" and op.a.width == op.b.width
        if (
            is_sum
            and isinstance(first, ops.Norm)
            and first.x == op.out
            and first.group <= WIDEST_NORM
        ):
            assert isinstance(op, ops.Combine)
            found.sums[first.out.source] = op
            found.absorbed.add(op.out.source)
        if isinstance(op, ops.Attention) and _is_paged(op, state):
            found.attentions[op.out.source] = ropes = _ropes_of(op, makers, readers)
            found.absorbed.update(rope.out.source for rope in ropes or ())
    return found


def _is_paged(op: ops.Attention, state: Sequence[StateGroup]) -> bool:
    style = op.style
    is_usual = style.reach == "causal" and style.distance_bias is None
    is_whole = None not in (op.queries, op.keys) and style.head_size <= _LARGEST_HEAD
    return is_usual and is_whole and op.slot is not None and state[op.slot.group].format == "f16"


def _ropes_of(
    op: ops.Attention, makers: dict[int, Op], readers: dict[int, list[Op | None]]
) -> tuple[ops.Rope, ops.Rope] | None:
    assert op.queries is not None and op.keys is not None
    queries, keys = makers[op.queries.source], makers[op.keys.source]
    if not (isinstance(queries, ops.Rope) and isinstance(keys, ops.Rope)):
        return None
    are_private = all(len(readers[rope.out.source]) == 1 for rope in (queries, keys))
    are_alike = (
        queries.rotation == keys.rotation and queries.pairs_neighbours == keys.pairs_neighbours
    )
    are_whole = (queries.out, keys.out) == (op.queries, op.keys)
    return (queries, keys) if are_private and are_alike and are_whole else None


def gated_experts(op: ops.Branches) -> tuple[list[str], list[str], ops.Activation] | None:
    """The two weights of each expert and their function, if all are the usual gated MLP."""
    ups, downs, functions = [], [], set()
    for program in op.programs:
        match program and program.ops:
            case (
                ops.Input(),
                ops.Linear(bias=None) as up,
                ops.Gate() as gate,
                ops.Linear(bias=None) as down,
            ):
                ups.append(up.weight)
                downs.append(down.weight)
                functions.add(gate.function)
            case _:
                return None
    is_mixture = op.scores is not None and op.base is None
    return (ups, downs, functions.pop()) if is_mixture and len(functions) == 1 else None
