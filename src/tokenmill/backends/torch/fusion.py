"""Which operations of a program the Triton kernels take, and which they do together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.ir.ops import Op, Program
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.state import StateGroup

_KERNEL_OPTIONS = {"window", "sinks", "softcap", "slopes", "sink_logits", "chunk_mask"}
# A batch without an image's rows is causal. `FastRun` gives any other to plain torch.
_KERNEL_OPTIONS |= {"spans_mask"}
_LARGEST_HEAD = 256
WIDEST_NORM = 16384


@dataclass
class Fusions:
    """Which operations run as one kernel. The keys are the sources of their results."""

    attentions: dict[int, tuple[Rope, Rope] | None] = field(default_factory=dict)
    """The attentions that the kernel takes, with the RoPE of queries and keys that it does too."""
    sums: dict[int, Combine] = field(default_factory=dict)
    """The addition that a norm does first."""
    absorbed: set[int] = field(default_factory=set)
    feeds: dict[int, str] = field(default_factory=dict)
    """Values that one product alone reads, which may be held in the type that it wants."""


def fusions_of(program: Program, state: Sequence[StateGroup]) -> Fusions:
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
        if isinstance(op, Attention) and _is_paged(op, state):
            found.attentions[op.out.source] = ropes = _ropes_of(op, makers, readers)
            found.absorbed.update(rope.out.source for rope in ropes or ())
    return found


def _is_paged(op: Attention, state: Sequence[StateGroup]) -> bool:
    """Whether the kernel of paged attention takes it."""
    options = {option for option, is_used in op.options().items() if is_used}
    fits = options <= _KERNEL_OPTIONS and op.style.head_size <= _LARGEST_HEAD
    return fits and op.slot is not None and state[op.slot.group].format == "f16"


def _ropes_of(
    op: Attention, makers: dict[int, Op], readers: dict[int, list[Op | None]]
) -> tuple[Rope, Rope] | None:
    assert op.queries is not None and op.keys is not None
    queries, keys = makers[op.queries.source], makers[op.keys.source]
    if not (isinstance(queries, Rope) and isinstance(keys, Rope)):
        return None
    are_private = all(len(readers[rope.out.source]) == 1 for rope in (queries, keys))
    are_alike = (
        queries.rotation == keys.rotation and queries.pairs_neighbours == keys.pairs_neighbours
    )
    are_whole = (queries.out, keys.out) == (op.queries, op.keys)
    fits = are_private and are_alike and are_whole and not (queries.offset or keys.offset)
    return (queries, keys) if fits else None
