"""Runs a program in plain torch, operation by operation."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tokenmill.backends.op_table import OpTable
from tokenmill.backends.torch import plain_attention
from tokenmill.backends.torch.run import Run
from tokenmill.backends.torch.weights import joined
from tokenmill.ir.ops import Activation, Op, Value
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.mean_rows import MeanRows, mean_spans
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router

OPERATIONS: OpTable[Callable[[Run, Any], torch.Tensor | tuple[torch.Tensor, ...]]] = OpTable(
    __package__
)
OPERATIONS.runs(Attention, *plain_attention.OPTIONS)(plain_attention.attention)

_FUNCTIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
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


class PlainRun(Run):
    def steps(self) -> Generator[None]:
        """Yields after each operation."""
        for op in self.operations():
            self.execute(op)
            yield

    def operations(self) -> Iterator[Op]:
        """Each operation, for the caller to run. It then frees what nothing will read again."""
        last_readers = {v.source: id(op) for op in self.program.ops for v in self._needs(op)}
        unneeded = defaultdict(list)
        for source in last_readers.keys() - {v.source for v in self.program.outputs.values()}:
            unneeded[last_readers[source]].append(source)
        for op in self.program.ops:
            yield op
            for source in unneeded[id(op)]:
                self.results.pop(source, None)

    def execute(self, op: Op) -> None:
        if isinstance(op, MoE) and op.gate_up not in self.model.weights.stacks:
            self.results[op.out.source] = self._on_host(op)
        else:
            self._run(op)

    def operands(self, op: Op) -> list[Value]:
        """One value of each result that the operation reads."""
        found = {value.source: value for value in self._needs(op) if value.source in self.results}
        return list(found.values())

    def finish(self) -> list[torch.Tensor]:
        """The program's outputs, in their order."""
        for _ in self.steps():
            pass
        return [self.read(value) for value in self.program.outputs.values()]

    def _on_host(self, op: MoE) -> torch.Tensor:
        assert self.model.host_experts is not None, "a plan without some experts needs the CPU's"
        self.inputs.require_host()
        operands = self.read(op.x), self.held(op.expert_ids), self.read(op.expert_weights)
        return self.model.host_experts.run(op, *operands)

    def _needs(self, op: Op) -> Iterator[Value]:
        return op.inputs()

    def _run(self, op: Op) -> None:
        made = OPERATIONS.handler(op)(self, op)
        if isinstance(made, tuple):
            self.results.update(zip((value.source for value in op.outputs()), made, strict=True))
        else:
            self.results[op.out.source] = made


def gated(
    function: Activation, x: torch.Tensor, limit: float | None = None, up_offset: float = 0
) -> torch.Tensor:
    gates, up = x.float().chunk(2, dim=1)
    if limit is not None:
        gates, up = gates.clamp(max=limit), up.clamp(-limit, limit)
    return _FUNCTIONS[function](gates) * (up + up_offset if up_offset else up)


def expert_activations(
    run: Run, op: MoE, products: torch.Tensor, ids: torch.Tensor | int, weights: torch.Tensor
) -> torch.Tensor:
    """The inputs of down, from the first products of rows with these experts and weights."""
    if op.weighs_inputs:  # The product is linear, so its result may take the input's weight.
        products = products * weights[:, None]
    if (bias := run.vector(op.gate_up_bias)) is not None:
        products = products + bias[ids]
    if not op.gated:
        return _FUNCTIONS[op.function](products.float())
    return gated(op.function, products, op.limit, op.up_offset)


@OPERATIONS.runs(Input)
def _input(run: Run, op: Input) -> torch.Tensor:
    return run.inputs.named[op.name]


@OPERATIONS.runs(Embed, "stand_in")
def _embed(run: Run, op: Embed) -> torch.Tensor:
    ids, features, rows = run.inputs.arrays[op.index], run.inputs.features, None
    if op.stand_in is not None:
        ids, features = torch.where(ids < 0, op.stand_in, ids), None
    if op.table is not None:
        (table,) = run.model.weights.matrices[op.table]
        rows = table.values(ids.clamp(min=0) + op.offset).float()
        if features is None or op.index != "tokens":
            return rows
    assert features is not None
    given = features[(-1 - ids).clamp(min=0)]
    return given if rows is None else torch.where(ids[:, None] < 0, given, rows)


@OPERATIONS.runs(Constant)
def _constant(run: Run, op: Constant) -> torch.Tensor:
    rows = len(run.inputs.arrays["tokens" if op.rows == "tokens" else "out_rows"])
    return run.model.weights.vectors[op.weight].expand(rows, -1)


@OPERATIONS.runs(Linear)
def _linear(run: Run, op: Linear) -> torch.Tensor:
    out = run.product(run.model.weights.matrices[op.weight], run.held(op.x))
    return out if op.bias is None else out + run.vector(op.bias)


@OPERATIONS.runs(Activate)
def _activate(run: Run, op: Activate) -> torch.Tensor:
    return _FUNCTIONS[op.function](run.read(op.x) * op.before) * op.after


@OPERATIONS.runs(Gate, "limit")
def _gate(run: Run, op: Gate) -> torch.Tensor:
    return gated(op.function, run.held(op.x), op.limit)


@OPERATIONS.runs(Clamp, "bounds")
def _clamp(run: Run, op: Clamp) -> torch.Tensor:
    if op.limit is None:
        return run.read(op.x).clamp(*run.model.weights.vectors[str(op.bounds)])
    return run.read(op.x).clamp(-op.limit, op.limit)


@OPERATIONS.runs(Combine, "by_head")
def _combine(run: Run, op: Combine) -> torch.Tensor:
    heads = run.read(op.a).unflatten(1, (op.b.width, op.span))
    return _COMBINATIONS[op.how](heads, run.read(op.b)[:, :, None]).flatten(1)


@OPERATIONS.runs(Norm)
def _norm(run: Run, op: Norm) -> torch.Tensor:
    groups = run.read(op.x).unflatten(1, (-1, op.group))
    if op.centers:
        groups = groups - groups.mean(dim=2, keepdim=True)
    out = (groups * (groups.square().mean(dim=2, keepdim=True) + op.epsilon).rsqrt()).flatten(1)
    if (weight := run.vector(op.weight)) is not None:
        out = out * weight.repeat(op.x.width // len(weight))
    if (bias := run.vector(op.bias)) is not None:
        out = out + bias.repeat(op.x.width // len(bias))
    return out


@OPERATIONS.runs(Rotation, "position_axes", "offset")
def _rotation(run: Run, op: Rotation) -> torch.Tensor:
    if op.positions is None:
        positions = run.inputs.arrays["positions"].float()[:, None]
    else:
        positions = run.read(op.positions)[:, run.model.constant(op.axes).long()]
    if op.offset:
        positions = positions + op.offset
    angles = positions * run.model.constant(op.frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale


@OPERATIONS.runs(PositionScale)
def _position_scale(run: Run, op: PositionScale) -> torch.Tensor:
    periods = (run.inputs.arrays["positions"][:, None] + op.offset) // op.period
    return 1 + op.strength * periods.float().log1p()


@OPERATIONS.runs(Rope, "offset")
def _rope(run: Run, op: Rope) -> torch.Tensor:
    heads = run.read(op.x).unflatten(1, (-1, op.head_size))
    cosine, sine = run.read(op.rotation)[:, None].chunk(2, dim=2)
    first, end, out = op.offset, op.offset + op.rotation.width, heads.clone()
    halves = slice(first, (first + end) // 2), slice((first + end) // 2, end)
    a, b = (slice(first, end, 2), slice(first + 1, end, 2)) if op.pairs_neighbours else halves
    out[..., a] = heads[..., a] * cosine - heads[..., b] * sine
    out[..., b] = heads[..., b] * cosine + heads[..., a] * sine
    return out.flatten(1)


@OPERATIONS.runs(Router, "sqrt_softplus", "expert_scales", "chosen")
def _router(run: Run, op: Router) -> tuple[torch.Tensor, torch.Tensor]:
    """It sorts where others use `topk`, which does not say how it breaks ties."""
    logits = run.read(op.logits)
    if op.scoring == "sqrt_softplus":
        scores = functional.softplus(logits).sqrt()
    else:
        scores = logits.softmax(dim=1) if op.scoring == "softmax" else logits.sigmoid()
    choices = scores if op.bias is None else scores + run.vector(op.bias)
    if op.groups > 1:
        grouped = choices.unflatten(1, (op.groups, -1))
        group_scores = grouped.topk(op.group_top_k).values.sum(dim=2)
        dropped = group_scores.argsort(descending=True, stable=True)[:, op.top_groups :, None]
        choices = grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -np.inf).flatten(1)
    weights, ids = (best[:, : op.top_k] for best in choices.sort(descending=True, stable=True))
    if op.chosen is not None:
        ids = run.read(op.chosen).long()
    is_by_score = op.bias is None and op.groups == 1 and op.chosen is None
    if not is_by_score:
        weights = scores.gather(1, ids)
    if op.normalizes:
        total = weights.sum(dim=1, keepdim=True)
        # The best of a softmax is never 0, so that case is spared a launch.
        is_negligible = is_by_score and op.scoring == "softmax" and op.epsilon < 1e-15
        weights = weights / (total if is_negligible else total + op.epsilon)
    if (scales := run.vector(op.expert_scales)) is not None:
        weights = weights * scales[ids]
    return ids, weights if op.scale == 1 else weights * op.scale


@OPERATIONS.runs(MoE, "no_gate", "limit", "up_offset", "biases", "weighs_inputs")
def _moe(run: Run, op: MoE) -> torch.Tensor:
    run.inputs.require_host()
    x, ids, weights = run.held(op.x), run.held(op.expert_ids), run.read(op.expert_weights)
    gate_up, down = (run.model.weights.stacks[name].members for name in (op.gate_up, op.down))
    out = x.new_zeros((len(x), op.out.width), dtype=torch.float32)
    for expert in ids.unique().tolist():
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        own = weights[rows, choices]
        inner = expert_activations(run, op, run.product(gate_up[expert], x[rows]), expert, own)
        results = run.product(down[expert], inner).float()
        if (bias := run.vector(op.down_bias)) is not None:
            results = results + bias[expert]
        out.index_add_(0, rows, results if op.weighs_inputs else own[:, None] * results)
    return out


@OPERATIONS.runs(LoRA)
def _lora(run: Run, op: LoRA) -> torch.Tensor:
    batch, out = run.inputs.batch, run.read(op.base)
    if batch.adapters is None:
        return out
    adapters = batch.adapters if op.x.rows == "tokens" else batch.adapters[batch.out_rows]
    for adapter in np.unique(adapters[adapters >= 0]):
        if pair := op.adapters[adapter]:
            down, up = (run.model.weights.matrices[name] for name in pair)
            rows = run.model.target.upload(np.flatnonzero(adapters == adapter))
            change = run.product(up, run.product(down, run.held(op.x)[rows]))
            out = out.index_add(0, rows, change.float())
    return out


@OPERATIONS.runs(OutputRows, "span", "interleaves")
def _output_rows(run: Run, op: OutputRows) -> torch.Tensor:
    x, rows = run.held(op.x), run.inputs.arrays["out_rows"]
    taken = [x[rows + step] for step in range(op.span)]
    return torch.stack(taken, dim=2).flatten(1) if op.interleaves else joined(taken)


@OPERATIONS.runs(MeanRows)
def _mean_rows(run: Run, op: MeanRows) -> torch.Tensor:
    batch = run.inputs.batch
    spans = mean_spans(batch.out_rows, batch.row_starts)
    return torch.stack([run.read(op.x, rows).mean(dim=0) for rows in spans])


@OPERATIONS.runs(AllReduce)
def _all_reduce(run: Run, op: AllReduce) -> torch.Tensor:
    return _summed_over_ranks(run, op, 0)


@OPERATIONS.runs(AllGather)
def _all_gather(run: Run, op: AllGather) -> torch.Tensor:
    """As a sum with zeros in the other ranks' columns, since the shares may differ in width."""
    return _summed_over_ranks(run, op, op.edges[run.model.rank])


def _summed_over_ranks(run: Run, op: AllReduce | AllGather, first_column: int) -> torch.Tensor:
    assert run.model.all_reduce is not None, "a sharded plan needs peers"
    run.inputs.require_host()
    x = run.read(op.x)
    out = x.new_zeros((len(x), op.out.width))
    out[:, first_column : first_column + op.x.width] = x
    if len(out):
        run.model.all_reduce(out)
    return out
