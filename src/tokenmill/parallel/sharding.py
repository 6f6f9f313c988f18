"""Rewrites a plan for one rank of tensor parallelism.

If an operation cannot be split without changing its weights' values, every rank runs all of it.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.contracts.backend import WeightSource
from tokenmill.ir.ops import Op, Program, Value
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import StateGroup
from tokenmill.parallel.blocks import Block, Blocks, narrowed
from tokenmill.parallel.cuts import UNIT, RankWeights, column_shares, shares


@dataclass(frozen=True)
class Shard:
    plan: ModelPlan
    weights: WeightSource
    feature_columns: slice
    """What its embedding takes of a batch's features."""


def shard_of(plan: ModelPlan, weights: WeightSource, rank: int, ranks: int) -> Shard:
    """Only the plan's `chief_program` is split. Rank 0 runs the other programs alone."""
    own = RankWeights(weights, plan.weights, rank, ranks)
    sharder = _Sharder(plan, own)
    main = sharder.main()
    programs = {**(plan.programs if rank == 0 else {}), plan.chief_program: main}
    sharded = replace(plan, programs=programs, weights=own.specs, state=_state_of(main, plan))
    return Shard(sharded.without_unused_weights(), own, sharder.feature_columns)


def _state_of(main: Program, whole: ModelPlan) -> tuple[StateGroup, ...]:
    """Each layer's state, as large as the rank's own operation asks."""
    layers = [list(group.layers) for group in whole.state]
    for op in main.ops:
        if op.slot is not None and (state := op.state()) is not None:
            (layers[op.slot.group][op.slot.layer],) = state.layers
    groups = zip(whole.state, layers, strict=True)
    return tuple(replace(group, layers=tuple(own)) for group, own in groups)


class _Sharder:
    def __init__(self, plan: ModelPlan, weights: RankWeights) -> None:
        self.feature_columns = slice(None)
        self._plan = plan
        self._main = plan.programs[plan.chief_program]
        self._first_new_source = self._main.next_source
        self._weights = weights
        self._rank, self._ranks = weights.rank, weights.ranks
        self._embeddings: dict[str, list[range]] = {}
        """The ranks' columns of each table. There are none if it stays whole."""
        self._gathering_norms: dict[int, list[range]] = {}
        """By its result, each norm whose input is split, with every rank's columns of that."""

    def main(self) -> Program:
        blocks = Blocks(self._main, self._ranks, whole=self._sharing_a_slot())
        kept, lasts = self._chosen(blocks)
        rewritten: list[Op] = []
        for op in self._main.ops:
            if isinstance(op, Linear) and op.out.source in lasts:
                product = self._partial_product(op, narrowed(op.x, kept), lasts[op.out.source])
                rewritten += [product] if blocks.adapter_of(op) else self._reduced(product)
            elif isinstance(op, LoRA) and op.base.source in lasts:
                span = lasts[op.base.source]
                rewritten += self._reduced(op.for_inputs(narrowed(op.x, kept), span, self._weights))
            elif isinstance(op, Norm) and op.out.source in self._gathering_norms:
                rewritten += self._norm_of_gathered(op, narrowed(op.x, kept))
            elif op.out.source in kept:
                rewritten.append(self._narrowed(op, kept))
            elif isinstance(op, Embed) and self._is_vocabulary(op.table):
                rewritten += self._embed(op)
            elif isinstance(op, Linear) and self._is_vocabulary(op.weight):
                rewritten += self._head(op)
            elif (term := op.as_partial_sum(self._weights)) is not None:
                rewritten += self._reduced(term)
            else:
                rewritten.append(op)
        return replace(self._main, ops=tuple(rewritten))

    def _is_vocabulary(self, name: str | None) -> bool:
        return name is not None and self._weights.spec(name).role == "vocabulary"

    def _sharing_a_slot(self) -> set[int]:
        """Operations that share a cache stay whole, since they would have to be split alike."""
        users = Counter(op.slot for program in self._plan.programs.values() for op in program.ops)
        return {op.out.source for op in self._main.ops if op.slot and users[op.slot] > 1}

    def _chosen(self, blocks: Blocks) -> tuple[Block, dict[int, range]]:
        """The columns kept of the results within blocks, and those of each block's last weight."""
        kept: Block = {}
        lasts: dict[int, range] = {}
        # From the end, so that a large block wins over a small one that feeds it.
        for op in reversed(self._main.ops):
            if op.out.source in kept:
                continue
            if isinstance(op, Norm) and (found := blocks.before_norm(op)):
                self._gathering_norms[op.out.source] = [span for span, _ in found]
                kept |= found[self._rank][1]
            if not isinstance(op, Linear):
                continue
            if self._is_vocabulary(op.weight):
                continue
            if found := blocks.ending_in(op, self._weights.parts(op.weight)):
                lasts[op.out.source], block = found[self._rank]
                kept |= block
        return kept, lasts

    def _narrowed(self, op: Op, kept: Block) -> Op:
        values = {"out": op.out, **op.named_inputs()}
        own = op.for_columns(kept[op.out.source], self._weights)
        return own.with_values({name: narrowed(value, kept) for name, value in values.items()})

    def _partial_product(self, op: Linear, x: Value, span: range) -> Linear:
        bias = op.bias if self._rank == 0 else None
        return replace(op, x=x, weight=self._weights.columns(op.weight, span), bias=bias)

    def _with_own_result(self, op: Op, width: int) -> Op:
        """The collective takes over the operation's result, so its readers stay as they are."""
        return replace(op, out=Value(self._first_new_source + op.out.source, op.out.rows, width))

    def _reduced(self, op: Op, root_only: bool = False) -> list[Op]:
        own = self._with_own_result(op, op.out.width)
        return [own, AllReduce(own.out, root_only, out=op.out)]

    def _gathered(self, op: Op, spans: list[range], root_only: bool = False) -> list[Op]:
        own = self._with_own_result(op, len(spans[self._rank]))
        edges = (0, *(span.stop for span in spans))
        return [own, AllGather(own.out, edges, root_only, out=op.out)]

    def _norm_of_gathered(self, op: Norm, own: Value) -> list[Op]:
        whole = self._with_own_result(op, op.x.width).out
        edges = (0, *(span.stop for span in self._gathering_norms[op.out.source]))
        return [AllGather(own, edges, False, out=whole), replace(op, x=whole)]

    def _embed(self, op: Embed) -> list[Op]:
        """The table is cut by columns, so that every rank has a part of every token."""
        assert op.table is not None
        parts = self._weights.parts(op.table)
        spans = column_shares(parts, op.width, self._ranks)
        if spans is None or any(part.order is not None for part in parts):
            self._embeddings[op.table] = []
            return [op]
        own = spans[self._rank]
        if not self._embeddings:  # Features stand in for the first table's rows.
            self.feature_columns = slice(own.start, own.stop)
        self._embeddings[op.table] = spans
        table = self._weights.columns(op.table, own)
        return self._gathered(replace(op, table=table, width=len(own)), spans)

    def _head(self, op: Linear) -> list[Op]:
        """A head that is tied to the embedding shares its cut. Any other is cut by rows."""
        if op.weight in self._embeddings:
            if not self._embeddings[op.weight]:
                return [op]
            own = self._embeddings[op.weight][self._rank]
            x = replace(op.x, start=op.x.start + own.start, width=len(own))
            return self._reduced(self._partial_product(op, x, own), root_only=True)
        if (spans := shares(op.out.width, UNIT, self._ranks)) is None:
            return [op]
        cut = op.for_columns(np.array(spans[self._rank]), self._weights)
        return self._gathered(cut, spans, root_only=True)
