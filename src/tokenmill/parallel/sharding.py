"""Rewrites a plan for one rank. What cannot be cut without loss stays whole on every rank."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenmill.contracts.backend import WeightSource
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program, Value
from tokenmill.ir.passes import weights_of
from tokenmill.ir.plan import ModelPlan, WeightSpec
from tokenmill.ir.state import KeysAndValues
from tokenmill.parallel.blocks import Block, Blocks, narrowed
from tokenmill.parallel.cuts import UNIT, Cut, CutWeights, Indices, column_shares, shares


@dataclass(frozen=True)
class Shard:
    plan: ModelPlan
    weights: WeightSource
    feature_columns: slice
    """What its embedding takes of a batch's features."""


def shard_of(plan: ModelPlan, weights: WeightSource, rank: int, ranks: int) -> Shard:
    """Only the main program is split. Rank 0 runs the others alone."""
    sharder = _Sharder(plan, weights, rank, ranks)
    programs = {**(plan.programs if rank == 0 else {}), "main": sharder.main()}
    used = {name for program in programs.values() for name in weights_of(program)}
    specs = {name: spec for name, spec in sharder.specs.items() if name in used}
    state = tuple(
        replace(group, layers=tuple(layers))
        for group, layers in zip(plan.state, sharder.layers, strict=True)
    )
    widths = {name: spec.columns for name, spec in plan.weights.items()}
    return Shard(
        replace(plan, programs=programs, weights=specs, state=state),
        CutWeights(weights, sharder.cuts, widths),
        sharder.feature_columns,
    )


class _Sharder:
    def __init__(self, plan: ModelPlan, weights: WeightSource, rank: int, ranks: int) -> None:
        self.specs = dict(plan.weights)
        self.cuts: dict[str, Cut] = {}
        self.layers = [list(group.layers) for group in plan.state]
        self.feature_columns = slice(None)
        self._main = plan.programs["main"]
        # A pipeline stage keeps the whole program's numbers for its values.
        self._first_new_value = 1 + max(op.out.source for op in self._main.ops)
        self._weights = weights
        self._rank, self._ranks = rank, ranks
        self._embedding: tuple[str, list[range]] | None = None

    def main(self) -> Program:
        program, partial_sums = self._with_blocks_cut(self._main)
        rewritten: list[Op] = []
        for op in program.ops:
            exchange: ops.Exchange | None = None
            if op.out.source in partial_sums:
                op, exchange = self._exchanged(op, op.out.width)
            elif isinstance(op, ops.Branches):
                op, exchange = self._mixture(op)
            elif isinstance(op, ops.Embed) and self._is_vocabulary(op.table):
                op, exchange = self._embed(op)
            elif isinstance(op, ops.Linear) and self._is_vocabulary(op.weight):
                op, exchange = self._head(op)
            rewritten += [op] if exchange is None else [op, exchange]
        return replace(program, ops=tuple(rewritten))

    def _is_vocabulary(self, name: str | None) -> bool:
        return name is not None and self.specs[name].role == "vocabulary"

    def _exchanged(self, op: Op, width: int, **how: Any) -> tuple[Op, ops.Exchange]:
        """The exchange takes over the operation's result, so that its readers stay as they are."""
        own = Value(self._first_new_value + op.out.source, op.out.rows, width)
        return replace(op, out=own), ops.Exchange(op.out, own, **how)

    def _with_blocks_cut(self, program: Program) -> tuple[Program, set[int]]:
        """Also returns the results that are now partial sums."""
        blocks = Blocks(program, self._ranks)
        kept: Block = {}
        lasts: dict[int, range] = {}
        for op in program.ops:
            if isinstance(op, ops.Linear) and not self._is_vocabulary(op.weight):
                found = blocks.ending_in(op, self._weights.parts(op.weight))
                if found is not None and not found[self._rank][1].keys() & lasts.keys():
                    lasts[op.out.source], block = found[self._rank]
                    kept |= block
        rewritten = []
        for op in program.ops:
            if isinstance(op, ops.Linear) and op.out.source in lasts:
                op = self._partial_product(op, narrowed(op.x, kept), lasts[op.out.source])
            elif op.out.source in kept:
                op = self._narrowed(op, kept)
            rewritten.append(op)
        return replace(program, ops=tuple(rewritten)), set(lasts)

    def _partial_product(self, op: ops.Linear, x: Value, span: range) -> ops.Linear:
        bias = op.bias if self._rank == 0 else None
        return replace(op, x=x, weight=self._cut(Cut(op.weight, columns=span)), bias=bias)

    def _narrowed(self, op: Op, kept: Block) -> Op:
        columns = kept[op.out.source]
        values = {n: narrowed(v, kept) for n, v in vars(op).items() if isinstance(v, Value)}
        own: Any = replace(op, **values)  # type: ignore[arg-type]
        if isinstance(op, ops.Linear):
            own = self._with_rows(own, columns)
        elif isinstance(op, ops.Norm):
            own = replace(
                own,
                weight=self._rows(op.weight, op, columns),
                bias=self._rows(op.bias, op, columns),
            )
        elif isinstance(op, ops.Attention):
            size = op.style.head_size
            slopes = op.style.slopes and tuple(
                op.style.slopes[head] for head in columns[::size] // size
            )
            own = replace(
                own, kv_heads=own.keys.width // size, style=replace(op.style, slopes=slopes)
            )
            if op.slot is not None:
                self.layers[op.slot.group][op.slot.layer] = KeysAndValues(own.kv_heads, size)
        narrow: Op = own
        return narrow

    def _rows(self, vector: str | None, op: ops.Norm, columns: Indices) -> str | None:
        """A norm's vector that repeats for each group serves as it is."""
        if vector is None or self.specs[vector].rows == op.group:
            return vector
        return self._cut(Cut(vector, rows=columns % self.specs[vector].rows))

    def _with_rows(self, op: ops.Linear, rows: Indices) -> ops.Linear:
        bias = None if op.bias is None else self._cut(Cut(op.bias, rows=rows))
        return replace(op, weight=self._cut(Cut(op.weight, rows=rows)), bias=bias)

    def _mixture(self, op: ops.Branches) -> tuple[Op, ops.Exchange | None]:
        """Each expert is split, so the ranks have equal work however rows are routed."""
        experts = [self._with_blocks_cut(program) for program in op.programs if program]
        is_split = all(sums == {expert.result.source} for expert, sums in experts)
        if op.scores is None or op.base is not None or not is_split:
            return op, None
        return self._exchanged(replace(op, programs=tuple(own for own, _ in experts)), op.out.width)

    def _embed(self, op: ops.Embed) -> tuple[Op, ops.Exchange | None]:
        """By columns, so that every rank has a part of every token."""
        assert op.table is not None
        spans = column_shares(self._weights.parts(op.table), op.out.width, self._ranks)
        if spans is None or any(part.order is not None for part in self._weights.parts(op.table)):
            self._embedding = op.table, []
            return op, None
        own, self._embedding = spans[self._rank], (op.table, spans)
        self.feature_columns = slice(own.start, own.stop)
        cut = replace(op, table=self._cut(Cut(op.table, columns=own)))
        return self._exchanged(cut, len(own), edges=_edges(spans))

    def _head(self, op: ops.Linear) -> tuple[Op, ops.Exchange | None]:
        if self._embedding is not None and self._embedding[0] == op.weight:
            if not self._embedding[1]:
                return op, None
            own = self._embedding[1][self._rank]
            x = replace(op.x, start=op.x.start + own.start, width=len(own))
            return self._exchanged(self._partial_product(op, x, own), op.out.width, is_last=True)
        if (spans := shares(op.out.width, UNIT, self._ranks)) is None:
            return op, None
        own = spans[self._rank]
        cut = self._with_rows(op, np.array(own))
        return self._exchanged(cut, len(own), edges=_edges(spans), is_last=True)

    def _cut(self, cut: Cut) -> str:
        spec, axis = self.specs[cut.weight], "columns" if cut.rows is None else "rows"
        name = f"{cut.weight}, {axis} of rank {self._rank} of {self._ranks}"
        rows = spec.rows if cut.rows is None else len(cut.rows)
        columns = spec.columns if cut.columns is None else len(cut.columns)
        self.cuts[name], self.specs[name] = cut, WeightSpec({name: rows}, columns, spec.role)
        return name


def _edges(spans: list[range]) -> tuple[int, ...]:
    return (0, *(span.stop for span in spans))
