"""Finds what can be split: a product whose inputs come, column by column, from other products.

Attention with its projections is such a block, and so is an MLP or a recurrence. A rank computes
some of the columns in between, and the last products of all ranks add up to the whole. Each
operation says which columns of its inputs it needs for some columns of its result.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tokenmill.contracts.backend import WeightPart
from tokenmill.ir.ops import ColumnReads, Program, Value
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.splitting import Columns, Heads
from tokenmill.parallel.cuts import can_cut, column_shares, inputs_in, shares

Block = dict[int, Columns]
"""The columns that one rank keeps of each result, by its source."""

_OUTSIDE = -1


class Blocks:
    def __init__(self, program: Program, ranks: int, whole: set[int]) -> None:
        """`whole` has the sources of the results that must not be split."""
        self._ranks = ranks
        self._makers = {value.source: op for op in program.ops for value in op.outputs()}
        self._places = {source: place for place, source in enumerate(self._makers)}
        self._adapters = {op.base: op for op in program.ops if isinstance(op, LoRA)}
        self._readers: defaultdict[int, set[int]] = defaultdict(set)
        for op in program.ops:
            for value in op.inputs():
                self._readers[value.source].add(op.out.source)
        for source in whole | {value.source for value in program.outputs.values()}:
            self._readers[source].add(_OUTSIDE)

    def adapter_of(self, last: Linear) -> LoRA | None:
        """The adapters of a product, which read its inputs too and so belong to its block."""
        return self._adapters.get(last.out)

    def ending_in(
        self, last: Linear, parts: Sequence[WeightPart]
    ) -> list[tuple[range, Block]] | None:
        """Each rank's columns of the last weight, and its block. None if any rank has none."""
        width = last.x.width
        if len(parts) > 1 or isinstance(self._makers[last.x.source], Linear):
            return None
        if self.adapter_of(last) and parts[0].order is not None:  # Its inputs would be scattered.
            return None
        if (heads := self._heads_behind(last.x)) is None:
            spans = column_shares(parts, width, self._ranks)
        else:
            spans = _head_shares(heads, width, self._ranks)
        if spans is None or not can_cut(parts, width, spans):
            return None
        readers = {last.out.source, (self.adapter_of(last) or last).out.source}
        return self._for_spans(last.x, readers, [(own, inputs_in(parts[0], own)) for own in spans])

    def before_norm(self, norm: Norm) -> list[tuple[range, Block]] | None:
        """The same for a norm over all heads, as in Mamba-2, whose input the ranks must gather."""
        is_only_reader = self._readers[norm.x.source] == {norm.out.source}
        if norm.group != norm.x.width or not is_only_reader:
            return None
        heads = self._heads_behind(norm.x)
        if heads is None or (spans := _head_shares(heads, norm.x.width, self._ranks)) is None:
            return None
        return self._for_spans(norm.x, {norm.out.source}, [(own, np.array(own)) for own in spans])

    def _for_spans(
        self, end: Value, readers: set[int], spans: Sequence[tuple[range, Columns]]
    ) -> list[tuple[range, Block]] | None:
        found = []
        for span, columns in spans:
            if (block := self._block(end, readers, columns)) is None:
                return None
            found.append((span, block))
        return found

    def _heads_behind(self, value: Value) -> Heads | None:
        """Those of an operation with heads whose columns reach the value one for one."""
        waiting, seen = [value], {value}
        while waiting:
            op = self._makers[waiting.pop().source]
            if op.out.width != value.width:
                continue
            if (heads := op.heads()) is not None:
                return heads
            behind = {own for own, _ in op.columns_read(np.arange(value.width)) or ()} - seen
            waiting += sorted(behind, key=lambda own: own.source)
            seen |= behind
        return None

    def _block(self, end: Value, readers: set[int], columns: Columns) -> Block | None:
        """What makes these columns of `end`. Only `readers` may use it from outside."""
        block: Block = {}
        reads: ColumnReads = [(end, columns)]
        read_whole: set[int] = set()
        waiting = {end.source: end.start + columns}
        while waiting:
            source = max(waiting, key=self._places.__getitem__)
            op, block[source] = self._makers[source], waiting.pop(source)
            if (own := op.columns_read(block[source])) is None:
                return None
            reads += own
            read_whole |= {value.source for value in {*op.inputs()} - {value for value, _ in own}}
            for value, wanted in own:
                earlier = waiting.get(value.source, wanted[:0])
                waiting[value.source] = np.union1d(earlier, value.start + wanted)
        members = {*block, *readers}
        is_private = all(self._readers[source] <= members for source in block)
        is_exact = all(narrowed(value, block).width == len(wanted) for value, wanted in reads)
        return block if is_private and is_exact and read_whole.isdisjoint(block) else None


def narrowed(value: Value, block: Block) -> Value:
    """Where the kept columns of a value lie in what the rank computes."""
    if value.source not in block:
        return value
    start, stop = np.searchsorted(block[value.source], [value.start, value.start + value.width])
    return Value(value.source, value.rows, int(stop - start), int(start), value.dtype)


def _head_shares(heads: Heads, width: int, ranks: int) -> list[range] | None:
    """Whole groups of heads. With more ranks than groups, a group's keys go to several ranks."""
    group = width // heads.groups
    if ranks <= heads.groups:
        return shares(width, group, ranks)
    spans = []
    for index, sharing in enumerate(shares(ranks, 1, heads.groups) or ()):
        if (own := shares(group, heads.size, len(sharing))) is None:
            return None
        spans += [range(index * group + span.start, index * group + span.stop) for span in own]
    return spans
