"""Runs a program with the Triton kernels, and in plain torch where there is none."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from tokenmill.backends.torch.fusion import WIDEST_NORM, Fusions
from tokenmill.backends.torch.kernels import attention, products, rows
from tokenmill.backends.torch.plain import PlainRun, expert_activations, gated
from tokenmill.backends.torch.weights import DeviceMatrix
from tokenmill.ir.ops import Activation, Op, Value
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.norm import Norm


@dataclass
class FastRun(PlainRun):
    fusions: Fusions = field(default_factory=Fusions)

    def multiply(self, matrix: DeviceMatrix, x: torch.Tensor) -> torch.Tensor:
        return matrix.multiply(x) if matrix.is_native else products.multiply(matrix, x)

    def _needs(self, op: Op) -> Iterator[Value]:
        source = op.out.source
        yield from op.inputs()
        for absorbed in (
            self.fusions.sums.get(source),
            *(self.fusions.attentions.get(source) or ()),
        ):
            yield from () if absorbed is None else absorbed.inputs()

    def _run(self, op: Op) -> None:
        source = op.out.source
        if source in self.fusions.absorbed:
            return
        match op:
            case Gate() if op.limit is None:
                self.results[source] = _gated(self.held(op.x), op.function, self._type_of(op))
            case Norm() if op.group <= WIDEST_NORM:
                self.results[source] = self._norm(op)
            case Attention() if op.style.mask == "spans" and self.inputs.features is not None:
                for unfused in (*(self.fusions.attentions.get(source) or ()), op):
                    super()._run(unfused)
            case Attention() if source in self.fusions.attentions:
                self.results[source] = self._attention(op)
            case MoE() if self.model.weights.are_contiguous(op.gate_up, op.down):
                self.results[source] = self._moe(op)
            case _:
                super()._run(op)

    def _type_of(self, op: Op) -> torch.dtype:
        """The type in which to hold its result: that which the one product that reads it wants."""
        weight = self.fusions.feeds.get(op.out.source)
        types = {part.input_type for part in self.model.weights.matrices[weight]} if weight else ()
        return next(iter(types)) if len(types) == 1 else torch.float32

    def _norm(self, op: Norm) -> torch.Tensor:
        total = self.fusions.sums.get(op.out.source)
        x, added = (self.held(op.x), None) if total is None else map(self.held, (total.a, total.b))
        weight, bias = self.vector(op.weight), self.vector(op.bias)
        out, summed = rows.norm(op, x, added, weight, bias, self._type_of(op))
        if total is not None:
            self.results[total.out.source] = summed
        return out

    def _attention(self, op: Attention) -> torch.Tensor:
        assert op.slot and op.queries and op.keys and op.values
        model, ropes = self.model, self.fusions.attentions[op.out.source]
        (cache,) = model.state[op.slot.group].layers[op.slot.layer]
        queries, keys = (op.queries, op.keys) if ropes is None else (rope.x for rope in ropes)
        is_exact = model.target.half == torch.float32
        rotated = rows.rotate_and_store(
            (self.held(queries), self.held(keys), self.held(op.values)),
            None if ropes is None else self.held(ropes[0].rotation),
            ropes is not None and ropes[0].pairs_neighbours,
            cache,
            self.inputs,
            op.slot.group,
            torch.float32 if is_exact else torch.float16,
        )
        slopes = model.constant(op.style.slopes) if op.style.slopes else None
        sinks = self.vector(op.style.sink_logits)
        return attention.attend(op, rotated, cache, self.inputs, slopes, sinks, self._type_of(op))

    def _moe(self, op: MoE) -> torch.Tensor:
        """Rows are sorted by expert on the device, so the shapes do not depend on the routing."""
        gate_up, down = (self.model.weights.stacks[name] for name in (op.gate_up, op.down))
        assert gate_up.contiguous and down.contiguous
        ids, order = self.held(op.expert_ids).flatten().sort(stable=True)
        starts = torch.searchsorted(ids, torch.arange(len(down.members) + 1, device=order.device))
        both = products.multiply(gate_up.contiguous, self.held(op.x)[order // op.top_k], starts)
        weights = self.read(op.expert_weights)
        if any(op.options().values()):
            inner = expert_activations(self, op, both, ids, weights.flatten()[order])
        else:
            inner = _gated(both, op.function, down.contiguous.input_type)
        results = products.multiply(down.contiguous, inner, starts)
        if (bias := self.vector(op.down_bias)) is not None:
            results = results + bias[ids]
        by_row = results[order.argsort()].unflatten(0, weights.shape)
        return (by_row if op.weighs_inputs else by_row * weights[:, :, None]).sum(dim=1)


def _gated(x: torch.Tensor, function: Activation, kind: torch.dtype) -> torch.Tensor:
    return rows.gate(x, function, kind) if function in rows.GATES else gated(function, x)
