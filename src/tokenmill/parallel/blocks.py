"""Finds what can be split: a product whose inputs come, column by column, from other products.

Attention with its projections is such a block, and so is an MLP. A rank computes some of the
columns in between, and the last products of all ranks add up to the whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.contracts.backend import WeightPart
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program, Value
from tokenmill.parallel.cuts import Indices, can_cut, column_shares, shares

Block = dict[int, Indices]
"""The columns that one rank keeps of each result, by its source."""
_Needs = list[tuple[Value, Indices]]


class Blocks:
    def __init__(self, program: Program, ranks: int) -> None:
        self._ranks = ranks
        self._makers = {op.out.source: op for op in program.ops}
        self._readers: defaultdict[int, set[int]] = defaultdict(set)
        for op in program.ops:
            for value in op.inputs():
                self._readers[value.source].add(op.out.source)
        for value in program.outputs:
            self._readers[value.source].add(-1)

    def ending_in(
        self, last: ops.Linear, parts: Sequence[WeightPart]
    ) -> list[tuple[range, Block]] | None:
        """Each rank's columns of the last weight, and its block. None if any rank has none."""
        if len(parts) > 1 or isinstance(self._makers[last.x.source], ops.Linear):
            return None
        if (attention := next(self._attentions_behind(last.x), None)) is None:
            spans = column_shares(parts, last.x.width, self._ranks)
        else:
            spans = _head_shares(attention, self._ranks)
        if spans is None or not can_cut(parts, last.x.width, spans):
            return None
        found = []
        for span in spans:
            columns = np.array(span) if (order := parts[0].order) is None else np.sort(order[span])
            if (block := self._block(last, columns.astype(np.intp))) is None:
                return None
            found.append((span, block))
        return found

    def _attentions_behind(self, value: Value) -> Iterator[ops.Attention]:
        op = self._makers[value.source]
        if isinstance(op, ops.Attention):
            yield op
        elif isinstance(op, ops.OutputRows) or (
            isinstance(op, ops.Combine) and op.how == "multiply"
        ):
            for inner in op.inputs():
                yield from self._attentions_behind(inner)

    def _block(self, last: ops.Linear, columns: Indices) -> Block | None:
        block: Block = {}
        needs: _Needs = [(last.x, columns)]
        waiting = {last.x.source: last.x.start + columns}
        while waiting:
            source = max(waiting)
            block[source] = waiting.pop(source)
            if (own := _needs_of(self._makers[source], block[source])) is None:
                return None
            needs += own
            for value, wanted in own:
                earlier = waiting.get(value.source, wanted[:0])
                waiting[value.source] = np.union1d(earlier, value.start + wanted)
        members = {*block, last.out.source}
        is_private = all(self._readers[source] <= members for source in block)
        is_exact = all(narrowed(value, block).width == len(wanted) for value, wanted in needs)
        return block if is_private and is_exact else None


def narrowed(value: Value, block: Block) -> Value:
    """Where the kept columns of a value lie in what the rank computes."""
    if value.source not in block:
        return value
    start, stop = np.searchsorted(block[value.source], [value.start, value.start + value.width])
    return Value(value.source, value.rows, int(stop - start), int(start))


def _head_shares(op: ops.Attention, ranks: int) -> list[range] | None:
    """Whole key heads. With more ranks than those, each is copied to the ranks that share it."""
    size, group = op.style.head_size, op.out.width // op.kv_heads
    if ranks <= op.kv_heads:
        return shares(op.out.width, group, ranks)
    spans = []
    for head, sharing in enumerate(shares(ranks, 1, op.kv_heads) or ()):
        if (own := shares(group, size, len(sharing))) is None:
            return None
        spans += [range(head * group + span.start, head * group + span.stop) for span in own]
    return spans


def _whole_units(columns: Indices, size: int) -> Indices | None:
    units = np.unique(columns // size)
    return units if len(units) * size == len(columns) else None


def _needs_of(op: Op, columns: Indices) -> _Needs | None:
    """The columns of its inputs from which it makes these. None if it needs them all."""
    match op:
        case ops.Linear():
            return []
        case ops.Activate():
            return [(op.x, columns)]
        case ops.OutputRows() if op.out.width == op.x.width:
            return [(op.x, columns)]
        case ops.Gate():
            return [(op.x, np.concatenate([columns, op.out.width + columns]))]
        case ops.Combine(how="multiply") if op.a.width == op.b.width:
            return [(op.a, columns), (op.b, columns)]
        case ops.Norm() if _whole_units(columns, op.group) is not None:
            return [(op.x, columns)]
        case ops.Rope() if _whole_units(columns, op.head_size) is not None:
            return [(op.x, columns)]
        case ops.Attention():
            return _needs_of_attention(op, columns)
    return None


def _needs_of_attention(op: ops.Attention, columns: Indices) -> _Needs | None:
    size, heads = op.style.head_size, _whole_units(columns, op.style.head_size)
    if heads is None or not (op.queries and op.keys and op.values) or op.style.distance_bias:
        return None
    kv_heads, counts = np.unique(heads * size // (op.out.width // op.kv_heads), return_counts=True)
    shared = (kv_heads[:, None] * size + np.arange(size)).ravel()
    needs = [(op.queries, columns), (op.keys, shared), (op.values, shared)]
    return needs if counts.min() == counts.max() else None
