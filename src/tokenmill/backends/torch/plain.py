"""Runs a program in plain torch, operation by operation."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch.nn import functional

from tokenmill.backends.torch import plain_state
from tokenmill.backends.torch.inputs import Inputs
from tokenmill.backends.torch.state import StatePages
from tokenmill.backends.torch.target import Target
from tokenmill.backends.torch.weights import DeviceMatrix, DeviceWeights, joined
from tokenmill.contracts.batch import PAGE_TOKENS, pages_for
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program, Slot, Value

FUNCTIONS: dict[ops.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": lambda x: x / 2 * torch.erfc(x * -(0.5**0.5)),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "relu_squared": lambda x: torch.relu(x).square(),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "exp": torch.exp,
    "softplus": functional.softplus,
}
_COMBINATIONS = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul}

Exchanger = Callable[[ops.Exchange, torch.Tensor], torch.Tensor]


@dataclass
class Model:
    """What stays the same from run to run."""

    target: Target
    weights: DeviceWeights
    state: Sequence[StatePages]
    exchange: Exchanger | None = None
    experts: dict[int, tuple[DeviceMatrix, DeviceMatrix]] = field(default_factory=dict)
    """The stacked weights of the mixtures that have them, by the identity of the operation."""
    _constants: dict[tuple[float, ...], torch.Tensor] = field(default_factory=dict)

    def constant(self, values: tuple[float, ...]) -> torch.Tensor:
        """Kept, since a graph cannot hold an upload."""
        if values not in self._constants:
            self._constants[values] = torch.tensor(values, dtype=torch.float32).to(
                self.target.device
            )
        return self._constants[values]


@dataclass
class PlainRun:
    """A value may be held in a half type, where only products read it or one has made it."""

    model: Model
    inputs: Inputs
    program: Program
    results: dict[int, torch.Tensor] = field(default_factory=dict)

    def steps(self) -> Generator[None]:
        """Yields after each operation, and frees what nothing will read again."""
        last_readers = {v.source: id(op) for op in self.program.ops for v in self._needs(op)}
        unneeded = defaultdict(list)
        for source in last_readers.keys() - {value.source for value in self.program.outputs}:
            unneeded[last_readers[source]].append(source)
        for op in self.program.ops:
            if (result := self._run(op)) is not None:
                self.results[op.out.source] = result
            for source in unneeded[id(op)]:
                self.results.pop(source, None)
            yield

    def finish(self) -> list[torch.Tensor]:
        """The result, and then the taps."""
        for _ in self.steps():
            pass
        return [self.read(value) for value in self.program.outputs]

    def held(self, value: Value) -> torch.Tensor:
        return self.results[value.source][:, value.start : value.start + value.width]

    def read(self, value: Value) -> torch.Tensor:
        return self.held(value).float()

    def _needs(self, op: Op) -> Iterator[Value]:
        return op.inputs()

    def _vector(self, name: str | None) -> torch.Tensor | None:
        return None if name is None else self.model.weights.vectors[name]

    def _sequences(self) -> Iterator[tuple[int, slice]]:
        for sequence, (start, stop) in enumerate(pairwise(self.inputs.batch.row_starts.tolist())):
            yield sequence, slice(start, stop)

    def _run(self, op: Op) -> torch.Tensor | None:
        read, arrays = self.read, self.inputs.arrays
        match op:
            case ops.Input():
                return self.held(op.out)
            case ops.Embed():
                return self._embed(op)
            case ops.Constant():
                rows = len(arrays["tokens" if op.out.rows == "tokens" else "out_rows"])
                return self.model.weights.vectors[op.weight].expand(rows, -1)
            case ops.Linear():
                return self._linear(op)
            case ops.Activate():
                return FUNCTIONS[op.function](read(op.x) * op.before) * op.after
            case ops.Gate():
                return self._gate(op)
            case ops.Combine():
                return _COMBINATIONS[op.how](read(op.a), read(op.b))
            case ops.Norm():
                return self._norm(op)
            case ops.Rotation():
                angles = arrays["positions"].float()[:, None] * self.model.constant(op.frequencies)
                return torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale
            case ops.Rope():
                return self._rope(op)
            case ops.Attention():
                return self._attention(op)
            case ops.Convolve():
                return torch.cat([self._convolve(op, *own) for own in self._sequences()])
            case ops.Recurrence():
                return torch.cat([self._recurrence(op, *own) for own in self._sequences()])
            case ops.Branches():
                return self._branches(op)
            case ops.OutputRows():
                x, span = self.held(op.x), op.out.width // op.x.width
                return joined([x[arrays["out_rows"] + step] for step in range(span)])
            case ops.MeanRows():
                batch = self.inputs.batch
                spans = zip(batch.out_rows.tolist(), batch.row_starts[1:].tolist(), strict=True)
                return torch.stack([read(op.x)[first:end].mean(dim=0) for first, end in spans])
            case ops.Exchange():
                assert self.model.exchange is not None
                return self.model.exchange(op, read(op.x))

    def _embed(self, op: ops.Embed) -> torch.Tensor:
        places, features, rows = self.inputs.arrays[op.index], self.inputs.features, None
        if op.table is not None:
            (table,) = self.model.weights.matrices[op.table]
            rows = table.values(places.clamp(min=0) + op.offset).float()
            if features is None or op.index != "tokens":
                return rows
        assert features is not None
        given = features[(-1 - places).clamp(min=0)]
        return given if rows is None else torch.where(places[:, None] < 0, given, rows)

    def _linear(self, op: ops.Linear) -> torch.Tensor:
        x, parts = self.held(op.x), self.model.weights.matrices[op.weight]
        out = joined([self._product(p, x if p.order is None else x[:, p.order]) for p in parts])
        return out if op.bias is None else out + self._vector(op.bias)

    def _product(self, matrix: DeviceMatrix, x: torch.Tensor) -> torch.Tensor:
        return matrix.multiply(x)

    def _gate(self, op: ops.Gate) -> torch.Tensor:
        gates, up = self.read(op.x).chunk(2, dim=1)
        return FUNCTIONS[op.function](gates) * up

    def _norm(self, op: ops.Norm) -> torch.Tensor:
        groups = self.read(op.x).unflatten(1, (-1, op.group))
        if op.centers:
            groups = groups - groups.mean(dim=2, keepdim=True)
        out = (groups * (groups.square().mean(dim=2, keepdim=True) + op.epsilon).rsqrt()).flatten(1)
        if (weight := self._vector(op.weight)) is not None:
            out = out * weight.repeat(op.x.width // len(weight))
        if (bias := self._vector(op.bias)) is not None:
            out = out + bias.repeat(op.x.width // len(bias))
        return out

    def _rope(self, op: ops.Rope) -> torch.Tensor:
        heads = self.read(op.x).unflatten(1, (-1, op.head_size))
        cosine, sine = self.read(op.rotation)[:, None].chunk(2, dim=2)
        width, out = op.rotation.width, heads.clone()
        halves = slice(width // 2), slice(width // 2, width)
        a, b = (slice(0, width, 2), slice(1, width, 2)) if op.pairs_neighbours else halves
        out[..., a] = heads[..., a] * cosine - heads[..., b] * sine
        out[..., b] = heads[..., b] * cosine + heads[..., a] * sine
        return out.flatten(1)

    def _attention(self, op: ops.Attention) -> torch.Tensor:
        return torch.cat([self._attend(op, *own) for own in self._sequences()])

    def _attend(self, op: ops.Attention, sequence: int, rows: slice) -> torch.Tensor:
        batch, style = self.inputs.batch, op.style
        places = self.inputs.arrays["places"][rows]
        if op.slot is None:
            pages = torch.arange(pages_for(len(places)), device=places.device)
            shape = (len(pages), 2, op.kv_heads, PAGE_TOKENS, style.head_size)
            cache = plain_state.Cache([places.new_empty(shape, dtype=torch.float16)], pages)
        else:
            layer = self.model.state[op.slot.group].layers[op.slot.layer]
            cache = plain_state.Cache(layer, self.inputs.table(op.slot.group)[sequence])
        if op.keys is not None and op.values is not None:
            news = torch.stack(
                [self.held(op.keys)[rows].float(), self.held(op.values)[rows].float()], 1
            )
            extra = None if op.slot is None else self.inputs.extra_pages(op.slot.group)
            by_head = news.unflatten(2, (op.kv_heads, -1))
            cache.write(places, by_head, None if extra is None else extra[rows])
        if op.queries is None:
            return places.new_zeros((len(places), op.out.width), dtype=torch.float32)
        past = int(batch.past_lens[sequence])
        source = 0 if batch.source_lens is None else int(batch.source_lens[sequence])
        biases = self._vector(style.distance_bias.weight if style.distance_bias else None)
        queries = self.held(op.queries)[rows].float()
        return plain_state.attend(op, queries, cache, past, source, biases)

    def _own_state(self, slot: Slot, sequence: int) -> torch.Tensor:
        batch, (pages,) = self.inputs.batch, self.model.state[slot.group].layers[slot.layer]
        state = pages[int(batch.page_tables[slot.group][sequence, 0])]
        return state.zero_() if batch.past_lens[sequence] == 0 else state

    def _convolve(self, op: ops.Convolve, sequence: int, rows: slice) -> torch.Tensor:
        x, earlier = self.held(op.x)[rows].float(), self._own_state(op.slot, sequence)
        return plain_state.convolve(x, earlier, self._vector(op.weight))

    def _recurrence(self, op: ops.Recurrence, sequence: int, rows: slice) -> torch.Tensor:
        inputs = [self.held(v)[rows].float() for v in (op.queries, op.keys, op.values, op.decay)]
        gate = self._vector(op.bonus) if op.strength is None else self.read(op.strength)[rows]
        return plain_state.recur(op, self._own_state(op.slot, sequence), inputs, gate)

    def _choices(self, op: ops.Branches) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's shares, and the programs that they are of."""
        if op.scores is not None:
            shares, chosen = self.read(op.scores).softmax(1).sort(descending=True, stable=True)
            shares, chosen = shares[:, : op.chosen], chosen[:, : op.chosen]
            return shares / shares.sum(dim=1, keepdim=True) if op.normalizes else shares, chosen
        batch = self.inputs.batch
        adapters = 0 * batch.tokens - 1 if batch.adapters is None else batch.adapters
        own = adapters if op.x.rows == "tokens" else adapters[batch.out_rows]
        chosen = self.model.target.upload(own[:, None])
        return torch.ones_like(chosen, dtype=torch.float32), chosen

    def _branches(self, op: ops.Branches) -> torch.Tensor:
        x, (shares, chosen) = self.held(op.x), self._choices(op)
        out = x.new_zeros((len(x), op.out.width), dtype=torch.float32)
        for number in chosen.unique().tolist():
            if number >= 0 and (program := op.programs[number]) is not None:
                rows, ranks = (chosen == number).nonzero(as_tuple=True)
                out[rows] += shares[rows, ranks, None] * self._branch(program, x[rows]).finish()[0]
        return out if op.base is None else out + self.read(op.base)

    def _branch(self, program: Program, x: torch.Tensor) -> "PlainRun":
        return type(self)(self.model, self.inputs, program, {program.ops[0].out.source: x})
