"""Adds adapters to a plan. Each row of a batch may take another, so `LoRA` applies them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from tokenmill.ir.ops import Op, Value
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer

# Far below any logit, and exact in every float type.
_MASKED_LOGIT = -(2.0**14)


@dataclass(frozen=True)
class Target:
    """One use of a weight that an adapter may change. A tied embedding has two."""

    weight: str
    is_lookup: bool = False

    def names(self, adapter: int) -> tuple[str, str]:
        """The matrices of the change up @ down: [rank, columns] and [rows, rank].

        A lookup's `down` is stored transposed. A vector has only `up`, with a rank of 1.
        """
        use = f"lookup of {self.weight}" if self.is_lookup else self.weight
        return f"adapter {adapter} down {use}", f"adapter {adapter} up {use}"


@dataclass(frozen=True)
class AdapterShape:
    ranks: Mapping[Target, int]
    vocabulary_size: int


@dataclass(frozen=True)
class Fill:
    """A weight that the pass adds: `value` for `count` rows from `first`, and zeros elsewhere."""

    value: float = 0
    first: int = 0
    count: int = 0


@dataclass
class AdaptedPlan:
    plan: ModelPlan
    fills: dict[str, Fill] = field(default_factory=dict)
    identities: set[str] = field(default_factory=set)
    """The weights that are identity matrices."""


def adaptable_targets(plan: ModelPlan) -> list[Target]:
    targets = []
    for op in plan.programs["main"].ops:
        if isinstance(op, Linear | Norm):
            targets += [Target(name) for name in op.weight_names() if name]
        elif isinstance(op, Embed) and op.table is not None:
            targets.append(Target(op.table, is_lookup=True))
    return list(dict.fromkeys(targets))


def with_adapters(
    plan: ModelPlan, adapters: Sequence[AdapterShape], base_vocabulary_size: int
) -> AdaptedPlan:
    """The plan has the largest vocabulary, and each row's logits are masked past its own."""
    return _Rewriter(plan, adapters, base_vocabulary_size).rewrite()


class _Rewriter:
    def __init__(self, plan: ModelPlan, adapters: Sequence[AdapterShape], base_size: int) -> None:
        self._result = AdaptedPlan(plan)
        self._main = plan.programs["main"]
        self._adapters = adapters
        self._base_size = base_size
        self._sources = count(self._main.next_source)
        self._trace = Tracer()
        self._trace.weights.update(plan.weights)
        self._ops: list[Op] = []

    def rewrite(self) -> AdaptedPlan:
        for op in self._main.ops:
            value = replace(op.out, source=next(self._sources))
            self._ops.append(replace(op, out=value))
            if isinstance(op, Linear):
                value = self._linear(op, value)
            elif isinstance(op, Embed) and op.table is not None:
                value = self._lookup(op, Target(op.table, is_lookup=True), value)
            elif isinstance(op, Norm):
                value = self._norm(op, value)
            if op.out == self._main.result:
                self._mask(value)
            self._ops[-1] = replace(self._ops[-1], out=op.out)  # What later operations read.
        plan = self._result.plan
        programs = {**plan.programs, "main": replace(self._main, ops=tuple(self._ops))}
        self._result.plan = replace(plan, programs=programs, weights=self._trace.weights)
        return self._result

    def _emit(self, op: Op) -> Value:
        (shape,) = op.shapes(self._trace.weights)
        out = Value(next(self._sources), shape.rows, shape.width)
        self._ops.append(replace(op, out=out))
        return out

    def _declare(self, name: str, rows: int, columns: int | None = None) -> str:
        return self._trace.weight({name: rows}, columns, "adapter")

    def _fill(self, fill: Fill, rows: int, columns: int | None = None) -> str:
        name = f"adapters' {fill} in {rows} by {columns}"
        self._result.fills[name] = fill
        return self._declare(name, rows, columns)

    def _ranks(self, target: Target) -> dict[int, int]:
        ranks = (adapter.ranks.get(target) for adapter in self._adapters)
        return {index: rank for index, rank in enumerate(ranks) if rank is not None}

    def _lora(self, x: Value, base: Value, pairs: Mapping[int, tuple[str, str]]) -> Value:
        return self._emit(LoRA(x, base, tuple(map(pairs.get, range(len(self._adapters))))))

    def _linear(self, op: Linear, value: Value) -> Value:
        target, pairs = Target(op.weight), {}
        for index, rank in self._ranks(target).items():
            down, up = target.names(index)
            pairs[index] = (
                self._declare(down, rank, op.x.width),
                self._declare(up, value.width, rank),
            )
        return self._add_bias(op.bias, self._lora(op.x, value, pairs) if pairs else value)

    def _lookup(self, op: Embed, target: Target, value: Value) -> Value:
        for index, rank in self._ranks(target).items():
            down, up = target.names(index)
            rows, stand_in = self._trace.weights[target.weight].rows, op.stand_in
            if self._result.plan.images is not None and op.index == "tokens" and stand_in is None:
                rows, stand_in = rows + 1, rows  # A picture's rows take one more, of zeros.
            table = self._declare(up, rows, rank)
            narrow = self._emit(Embed(table, rank, op.index, op.offset, stand_in))
            identity = self._declare(f"adapters' identity of {rank}", rank, rank)
            self._result.identities.add(identity)
            pair = identity, self._declare(down, value.width, rank)
            value = self._lora(narrow, value, {index: pair})
        return value

    def _norm(self, op: Norm, value: Value) -> Value:
        if (change := self._vector_change(op.weight, value)) is not None:
            unit = self._emit(Norm(op.x, op.group, op.epsilon, op.centers))
            scaled = self._emit(Combine("multiply", unit, change))
            value = self._emit(Combine("add", value, scaled))
        return self._add_bias(op.bias, value)

    def _add_bias(self, bias: str | None, value: Value) -> Value:
        change = self._vector_change(bias, value)
        return value if change is None else self._emit(Combine("add", value, change))

    def _vector_change(self, weight: str | None, like: Value) -> Value | None:
        """Each row's change to a vector, which repeats to the width of `like`."""
        if weight is None or not (ranks := self._ranks(Target(weight))):
            return None
        names = {index: Target(weight).names(index)[1] for index in ranks}
        columns = {index: self._declare(name, like.width, 1) for index, name in names.items()}
        return self._by_adapter(Fill(), columns, like)

    def _by_adapter(self, start: Fill, columns: Mapping[int, str], like: Value) -> Value:
        """The vector `start` in every row, plus the column of the row's adapter."""
        one = Fill(1, 0, 1)
        ones = self._emit(Constant(self._fill(one, 1), like.rows))
        base = self._emit(Constant(self._fill(start, like.width), like.rows))
        pairs = {index: (self._fill(one, 1, 1), name) for index, name in columns.items()}
        return self._lora(ones, base, pairs)

    def _mask(self, logits: Value) -> None:
        base, columns = self._base_size, {}
        for index, adapter in enumerate(self._adapters):
            if added := adapter.vocabulary_size - base:
                value = -_MASKED_LOGIT if added > 0 else _MASKED_LOGIT
                fill = Fill(value, min(base, adapter.vocabulary_size), abs(added))
                columns[index] = self._fill(fill, logits.width, 1)
        if columns:
            mask = self._by_adapter(Fill(_MASKED_LOGIT, base, logits.width - base), columns, logits)
            self._emit(Combine("add", logits, mask))
