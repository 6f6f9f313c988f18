"""Runs a program with the Triton kernels, and in plain torch where there is none."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from tokenmill.backends.torch.fusion import WIDEST_NORM, Fusions, gated_experts
from tokenmill.backends.torch.kernels import attention, products, rows
from tokenmill.backends.torch.plain import FUNCTIONS, PlainRun
from tokenmill.backends.torch.weights import DeviceMatrix
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Value


@dataclass
class FastRun(PlainRun):
    fusions: Fusions = field(default_factory=Fusions)

    def _needs(self, op: Op) -> Iterator[Value]:
        source = op.out.source
        yield from op.inputs()
        for absorbed in (
            self.fusions.sums.get(source),
            *(self.fusions.attentions.get(source) or ()),
        ):
            yield from () if absorbed is None else absorbed.inputs()

    def _run(self, op: Op) -> torch.Tensor | None:
        return None if op.out.source in self.fusions.absorbed else super()._run(op)

    def _type_of(self, op: Op) -> torch.dtype:
        weight = self.fusions.feeds.get(op.out.source)
        types = {part.input_type for part in self.model.weights.matrices[weight]} if weight else ()
        return next(iter(types)) if len(types) == 1 else torch.float32

    def _product(self, matrix: DeviceMatrix, x: torch.Tensor) -> torch.Tensor:
        return matrix.multiply(x) if matrix.is_native else products.multiply(matrix, x)

    def _gate(self, op: ops.Gate) -> torch.Tensor:
        return _gated(self.held(op.x), op.function, self._type_of(op))

    def _norm(self, op: ops.Norm) -> torch.Tensor:
        if op.group > WIDEST_NORM:
            return super()._norm(op)
        total = self.fusions.sums.get(op.out.source)
        x, added = (self.held(op.x), None) if total is None else map(self.held, (total.a, total.b))
        weight, bias = self._vector(op.weight), self._vector(op.bias)
        out, summed = rows.norm(op, x, added, weight, bias, self._type_of(op))
        if total is not None:
            self.results[total.out.source] = summed
        return out

    def _attention(self, op: ops.Attention) -> torch.Tensor:
        if op.out.source not in self.fusions.attentions:
            return super()._attention(op)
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
        return attention.attend(op, rotated, cache, self.inputs, slopes, self._type_of(op))

    def _branches(self, op: ops.Branches) -> torch.Tensor:
        """Rows are sorted by expert on the device, so the shapes do not depend on the routing."""
        if id(op) not in self.model.experts or (experts := gated_experts(op)) is None:
            return super()._branches(op)
        (up, down), (shares, chosen) = self.model.experts[id(op)], self._choices(op)
        numbers, order = chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(
            numbers, torch.arange(len(op.programs) + 1, device=order.device)
        )
        hidden = products.multiply(up, self.held(op.x)[order // op.chosen], starts)
        results = products.multiply(down, _gated(hidden, experts[2], down.input_type), starts)
        by_row = results[order.argsort()].unflatten(0, (len(shares), op.chosen))
        return (by_row * shares[:, :, None]).sum(dim=1)


def _gated(x: torch.Tensor, function: ops.Activation, kind: torch.dtype) -> torch.Tensor:
    if function in rows.GATES:
        return rows.gate(x, function, kind)
    gates, up = x.float().chunk(2, dim=1)
    return FUNCTIONS[function](gates) * up
