"""Runs a program with the Triton kernels, and in plain torch where there is none."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from tokenmill.backends.torch.fusion import WIDEST_NORM, Fusions, has_kernel
from tokenmill.backends.torch.kernels import attention, experts, products, recurrent, rows
from tokenmill.backends.torch.kernels.cache import LayerCache, rotate_and_store
from tokenmill.backends.torch.plain import PlainRun
from tokenmill.backends.torch.weights import DeviceMatrix
from tokenmill.ir.ops import Op, Value
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.mean_rows import MeanRows
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.router import Router
from tokenmill.ir.ops.sum_groups import SumGroups


@dataclass
class FastRun(PlainRun):
    fusions: Fusions = field(default_factory=Fusions)
    _by_adapter: dict[tuple[str, int], products.Assignment] = field(default_factory=dict)

    def held(self, value: Value) -> torch.Tensor:
        """The kernels take any stride between rows, but none between columns."""
        tensor = super().held(value)
        return tensor if tensor.stride(1) == 1 else tensor.contiguous()

    def multiply(self, matrix: DeviceMatrix, x: torch.Tensor) -> torch.Tensor:
        if self._suits_blas(matrix):
            return matrix.multiply(x)
        return products.multiply(self.model.target, matrix, x)

    def _suits_blas(self, matrix: DeviceMatrix) -> bool:
        """cuBLAS chooses its order of summation by the number of rows."""
        return matrix.is_native and not self.model.target.is_invariant

    def _needs(self, op: Op) -> Iterator[Value]:
        source = op.out.source
        yield from op.inputs()
        for absorbed in (self.fusions.sums.get(source), *self.fusions.ropes.get(source, ())):
            yield from () if absorbed is None else absorbed.inputs()

    def _run(self, op: Op) -> None:
        if op.out.source in self.fusions.absorbed:
            return
        if isinstance(op, Router):
            vectors = self.vector(op.bias), self.vector(op.expert_scales)
            routing = experts.route(op, self.held(op.logits), *vectors, self._optional(op.chosen))
            self.results.update(zip((v.source for v in op.outputs()), routing, strict=True))
        elif (result := self._by_kernel(op)) is not None:
            self.results[op.out.source] = result
        else:
            super()._run(op)

    def _by_kernel(self, op: Op) -> torch.Tensor | None:
        match op:
            case Linear():
                return self._linear(op)
            case GroupedLinear():
                return self._grouped_linear(op)
            case Gate():
                x, kind = self.held(op.x), self._type_of(op)
                return rows.activate(x, op.function, kind, is_gated=True, limit=op.limit)
            case Activate():
                x, kind = self.held(op.x), self._type_of(op)
                return rows.activate(x, op.function, kind, before=op.before, after=op.after)
            case Norm() if op.group <= WIDEST_NORM:
                return self._norm(op)
            case SumGroups():
                return rows.sum_groups(self.held(op.x), op.group)
            case MeanRows():
                return rows.mean_rows(self.held(op.x), self.inputs)
            case Rope():
                x, rope = self.held(op.x), (op, self.held(op.rotation))
                return rotate_and_store(
                    (x, None, None), op.head_size, rope, None, self.inputs, torch.float32
                )
            case Attention() if has_kernel(op):
                return self._attention(op)
            case Convolve() if has_kernel(op):
                weight, bias = self.vector(op.weight), self.vector(op.bias)
                (state,) = self._state(op)
                return recurrent.convolve(op, self.held(op.x), weight, bias, state, self.inputs)
            case Recurrence():
                values = op.queries, op.keys, op.values, op.decay, op.strength, op.removal
                given, (state,) = list(map(self._optional, values)), self._state(op)
                return recurrent.recur(op, given, self.vector(op.bonus), state, self.inputs)
            case MoE():
                return self._moe(op)
            case LoRA():
                return self._lora(op)
        return None

    def _optional(self, value: Value | None) -> torch.Tensor | None:
        return None if value is None else self.held(value)

    def _state(self, op: Op) -> list[torch.Tensor]:
        assert op.slot is not None
        return self.model.state[op.slot.group].layers[op.slot.layer]

    def _type_of(self, op: Op) -> torch.dtype:
        """The type in which to hold its result: that which the one product that reads it wants."""
        weight = self.fusions.feeds.get(op.out.source)
        types = {part.input_type for part in self.model.weights.matrices[weight]} if weight else ()
        return next(iter(types)) if len(types) == 1 else torch.float32

    def _whole_matrix(self, name: str) -> DeviceMatrix | None:
        """None for a matrix in several parts, or with its columns in another order."""
        matrix, *others = self.model.weights.matrices[name]
        return None if others or matrix.order is not None else matrix

    def _linear(self, op: Linear) -> torch.Tensor | None:
        matrix = self._whole_matrix(op.weight)
        if matrix is None or self._suits_blas(matrix):
            return None
        return products.multiply(self.model.target, matrix, self.held(op.x), self.vector(op.bias))

    def _grouped_linear(self, op: GroupedLinear) -> torch.Tensor:
        matrix = self._whole_matrix(op.weight) or self.model.weights.expanded(op.weight)
        heads, inputs = self.held(op.x).unflatten(1, (op.groups, -1)), matrix.layout.columns
        outputs = matrix.rows // op.groups
        out = heads.new_empty((*heads.shape[:2], outputs + op.passed), dtype=torch.float32)
        products.multiply_heads(self.model.target, matrix, heads[..., :inputs], out[..., :outputs])
        if op.passed:
            out[..., outputs:] = heads[..., inputs:]
        return out.flatten(1)

    def _norm(self, op: Norm) -> torch.Tensor:
        total = self.fusions.sums.get(op.out.source)
        x, added = (self.held(op.x), None) if total is None else map(self.held, (total.a, total.b))
        weight, bias = self.vector(op.weight), self.vector(op.bias)
        out, summed = rows.norm(op, x, added, weight, bias, self._type_of(op))
        if total is not None:
            self.results[total.out.source] = summed
        return out

    def _attention(self, op: Attention) -> torch.Tensor:
        target, ropes = self.model.target, self.fusions.ropes.get(op.out.source)
        queries, keys = (op.queries, op.keys) if ropes is None else (rope.x for rope in ropes)
        if op.slot is None:
            cache = LayerCache.temporary(op, len(self.inputs.arrays["places"]), target.device)
        else:
            cache = LayerCache.of(self._state(op), self.inputs, op.slot.group)
        rotated = rotate_and_store(
            (self._optional(queries), self._optional(keys), self._optional(op.values)),
            op.style.head_size,
            None if ropes is None else (ropes[0], self.held(ropes[0].rotation)),
            cache,
            self.inputs,
            torch.float32 if target.half == torch.float32 else torch.float16,
        )
        if rotated is None:
            return cache.keys.new_empty((len(self.inputs.arrays["places"]), 1), dtype=torch.float32)
        if op.out.rows == "outputs":
            tiles = self._output_row_tiles
        elif op.style.mask == "indices":
            tiles = self._row_tiles
        else:
            tiles = attention.Tiles(self.inputs.arrays["tiles"], self.inputs.tile_rows)
        modifiers, kind = self._modifiers(op), self._type_of(op)
        return attention.attend(target, op, rotated, cache, self.inputs, tiles, modifiers, kind)

    def _modifiers(self, op: Attention) -> attention.Modifiers:
        style, biases, given = op.style, None, None
        if style.distance_bias is not None:
            by_bucket = self.model.weights.vectors[style.distance_bias.weight]
            buckets = self.model.constant(style.distance_bias.buckets).long()
            biases = by_bucket.view(-1, op.out.width // style.out_size)[buckets]
        if style.mask == "spans":
            given = self._image_spans
        elif style.mask == "windows":
            given = self._windows
        elif op.mask_input is not None:
            given = attention.without_repeats(self.held(op.mask_input))
        slopes = self.model.constant(style.slopes) if style.slopes else None
        return attention.Modifiers(slopes, self.vector(style.sink_logits), biases, given)

    @cached_property
    def _row_tiles(self) -> attention.Tiles:
        return attention.tiles_of_rows(self.inputs, slice(None))

    @cached_property
    def _output_row_tiles(self) -> attention.Tiles:
        return attention.tiles_of_rows(self.inputs, self.inputs.arrays["out_rows"])

    @cached_property
    def _image_spans(self) -> torch.Tensor:
        is_image = self.inputs.arrays["tokens"] < 0
        return attention.ends_of_runs(self.inputs, is_image & is_image.roll(-1))

    @cached_property
    def _windows(self) -> torch.Tensor:
        types = self.inputs.arrays["token_types"]
        return attention.ends_of_runs(self.inputs, types == types.roll(-1))

    def _moe(self, op: MoE) -> torch.Tensor | None:
        """Rows are sorted by expert on the device, so the shapes do not depend on the routing."""
        target, stacks = self.model.target, self.model.weights.stacks
        gate_up, down = stacks[op.gate_up].contiguous, stacks[op.down].contiguous
        if gate_up is None or down is None:
            return None
        x, weights = self.held(op.x), self.read(op.expert_weights).contiguous()
        if not len(x):
            return x.new_empty((0, op.out.width), dtype=torch.float32)
        most_rows = min(products.most_tile_rows(target, stack) for stack in (gate_up, down))
        chosen = experts.assign(self.held(op.expert_ids), len(stacks[op.down].members), most_rows)
        inner = rows.activate(
            products.multiply(target, gate_up, x, self.vector(op.gate_up_bias), chosen),
            op.function,
            down.input_type,
            is_gated=op.gated,
            # The product is linear, so its result may take the input's weight.
            row_factors=weights if op.weighs_inputs else None,
            limit=op.limit,
            up_offset=op.up_offset,
        )
        results = products.multiply(target, down, inner, self.vector(op.down_bias), chosen)
        by_row = results.unflatten(0, weights.shape)
        return rows.sum_parts(by_row, None if op.weighs_inputs else weights)

    def _lora(self, op: LoRA) -> torch.Tensor:
        """An adapter is an expert that each row chooses at most once."""
        base, arrays = self.read(op.base), self.inputs.arrays
        if not any(op.adapters):
            return base
        down, up = self.model.weights.adapter_stacks(op.adapters)
        if "adapters" not in arrays or not len(base):
            return base
        if (key := (op.x.rows, len(op.adapters))) not in self._by_adapter:
            ids = arrays["adapters"]
            ids = ids if op.x.rows == "tokens" else ids[arrays["out_rows"]]
            most_rows = products.most_tile_rows(self.model.target, down)
            self._by_adapter[key] = experts.assign(ids[:, None], len(op.adapters), most_rows)
        target, chosen = self.model.target, self._by_adapter[key]
        out = base.clone(memory_format=torch.contiguous_format)
        inner = products.multiply(target, down, self.held(op.x), None, chosen)
        products.add_product(target, up, inner, chosen, out)
        return out
