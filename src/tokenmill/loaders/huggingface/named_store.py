"""Finds a plan's weights in safetensors, wherever the family keeps them."""

import re
from abc import abstractmethod

from tokenmill.ir.naming import Naming, Pick, Source
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore, float_tensor
from tokenmill.quant.formats import FLOATS

_EXPERT = re.compile(
    r"(?P<stack>.*\.experts)\.(?P<number>\d+)\.(?P<layer>gate|up|down)_proj\.weight"
)


class NamedStore(TensorStore):
    def adopt(self, naming: Naming) -> None:
        super().adopt(naming)
        self.arrays.rename(naming.usual_name)

    def has(self, name: str) -> bool:
        return self.naming.source(name).name in self.arrays

    def tensor(self, name: str, shape: Shape) -> Tensor:
        source = self._in_stack(self.naming.source(name), shape[0])
        if source.pick is not None:
            shape = (source.pick.total,) if len(shape) == 1 else (source.pick.total, shape[1])
        tensor = self._stored(source, source.name, shape)
        for copy in self.arrays.copies_of(source.name):
            tensor = tensor.checked_against(self._stored(source, copy, shape))
        if source.pick is not None:
            tensor = tensor.picked(source.pick.rows())
        if source.adds_one:
            tensor = tensor.changed(lambda values: values + 1, FLOATS["f32"])
        return tensor.with_unit_rows() if source.has_unit_rows else tensor

    @abstractmethod
    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        """None for a layer that was left as it was."""

    def _stored(self, source: Source, name: str, shape: Shape) -> Tensor:
        layer, is_layer = name.removesuffix(".weight"), len(shape) == 2 and source.member is None
        if is_layer and (found := self._quantized(layer, shape[0], shape[-1])):
            return found
        array = self.arrays.take(name, FLOATS)
        if source.member is not None:
            array = self.arrays.member(array, source.member)
        stored_shape = shape[::-1] if source.is_transposed else shape
        return float_tensor(self.arrays.flattened(array, stored_shape), source.is_transposed)

    def _in_stack(self, source: Source, rows: int) -> Source:
        """Newer checkpoints keep all the experts of a layer in two tensors."""
        match = _EXPERT.fullmatch(source.name)
        if match is None or f"{match['stack']}.gate_up_proj" not in self.arrays:
            return source
        if match["layer"] == "down":
            return Source(f"{match['stack']}.down_proj", member=int(match["number"]))
        half = Pick(rows if match["layer"] == "up" else 0, rows, 2 * rows, 2 * rows)
        return Source(f"{match['stack']}.gate_up_proj", half, int(match["number"]))
