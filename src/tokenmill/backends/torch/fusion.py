"""Which operations of a program the Triton kernels take, and which they do together."""

from collections import defaultdict
from dataclasses import dataclass, field

from tokenmill.backends.torch.inputs import TILE_ROWS
from tokenmill.ir.ops import Op, Program
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.rope import Rope

# The kernel holds a head of the result in registers, and of the queries in shared memory.
_LARGEST_VALUE, _LARGEST_KEY = 512, 576
WIDEST_NORM = 16384


@dataclass
class Fusions:
    """Which operations run as one kernel. The keys are the sources of their results."""

    ropes: dict[int, tuple[Rope, Rope]] = field(default_factory=dict)
    """The RoPE of queries and keys that an attention does first."""
    sums: dict[int, Combine] = field(default_factory=dict)
    """The addition that a norm does first."""
    absorbed: set[int] = field(default_factory=set)
    feeds: dict[int, str] = field(default_factory=dict)
    """Values that one product alone reads, which may be held in the type that it wants."""


def fusions_of(program: Program) -> Fusions:
    makers = {value.source: op for op in program.ops for value in op.outputs()}
    readers: defaultdict[int, list[Op | None]] = defaultdict(list)
    for op in program.ops:
        for value in op.inputs():
            readers[value.source].append(op)
    for value in program.outputs.values():
        readers[value.source].append(None)

    found = Fusions()
    for op in program.ops:
        first, *others = readers[op.out.source] or [None]
        if isinstance(first, Linear) and not others:
            found.feeds[op.out.source] = first.weight
        is_sum = isinstance(op, Combine) and op.how == "add" and op.a.width == op.b.width
        if is_sum and isinstance(first, Norm) and first.x == op.out and first.group <= WIDEST_NORM:
            assert isinstance(op, Combine)
            found.sums[first.out.source] = op
            found.absorbed.add(op.out.source)
        if isinstance(op, Attention) and (ropes := _ropes_of(op, makers, readers)):
            found.ropes[op.out.source] = ropes
            found.absorbed.update(rope.out.source for rope in ropes)
    return found


def has_kernel(op: Attention | Convolve) -> bool:
    if isinstance(op, Convolve):
        return (op.taps - 1) * op.dilation <= TILE_ROWS
    return op.style.out_size <= _LARGEST_VALUE and op.style.head_size <= _LARGEST_KEY


def varies_with_batch(op: Op) -> bool:
    """Whether plain torch does its sums, in an order that may depend on the other rows."""
    if isinstance(op, Attention | Convolve):
        return not has_kernel(op)
    return op.topic in ("sparse", "streams") or (isinstance(op, Norm) and op.group > WIDEST_NORM)


def _ropes_of(
    op: Attention, makers: dict[int, Op], readers: dict[int, list[Op | None]]
) -> tuple[Rope, Rope] | None:
    if op.queries is None or op.keys is None or not has_kernel(op):
        return None
    queries, keys = makers[op.queries.source], makers[op.keys.source]
    if not (isinstance(queries, Rope) and isinstance(keys, Rope)):
        return None
    are_private = all(len(readers[rope.out.source]) == 1 for rope in (queries, keys))
    forms = {(r.rotation, r.pairs_neighbours, r.offset, r.head_size) for r in (queries, keys)}
    are_alike = len(forms) == 1 and queries.head_size == op.style.head_size
    are_whole = (queries.out, keys.out) == (op.queries, op.keys)
    return (queries, keys) if are_private and are_alike and are_whole else None
