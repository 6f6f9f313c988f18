"""The tensors of a GGUF file."""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.contracts.layouts import GgufLayout, GgufTensor
from tokenmill.ir.arrays import F32
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.decoding import MATRIX_TYPES, stored_tensor, with_stored_scale
from tokenmill.loaders.gguf.naming import GgufNaming
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore, shape_of, with_blocks_transposed
from tokenmill.quant.formats import FLOATS

# Where a fused weight's first tensor is missing, the file holds the whole weight under this name.
_FUSED_NAMES = {
    ".attn_q.": ".attn_qkv.",
    ".ffn_gate.": ".ffn_up.",
    ".ffn_gate_exps.": ".ffn_gate_up_exps.",
}


class GgufStore(TensorStore):
    def __init__(self, arrays: ArrayCatalog, layout: GgufLayout, config: Mapping[str, Any]) -> None:
        self._gguf_naming = GgufNaming(layout, config)
        super().__init__(arrays, (layout.tensors, layout.permutes_qk, *self._gguf_naming.sources))
        self.architecture = layout.architecture
        self._config = config
        sources = (own.name for table in self._gguf_naming.sources for own in table.values())
        names = (*layout.tensors.values(), *sources)
        self._planned_scales = tuple(name for name in names if name.endswith(".scale"))

    def with_arrays(self, arrays: ArrayCatalog) -> "GgufStore":
        other = copy.copy(self)
        other.arrays = arrays
        return other

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        name = next(iter(segments))
        if self._gguf_naming.is_declared(name, self.arrays):
            return super().find(segments, columns)
        source, member = self._gguf_naming.source(name, self.arrays)
        first = source.name
        for apart, together in _FUSED_NAMES.items():
            fused = first.replace(apart, together)
            if first not in self.arrays and fused in self.arrays and len(segments) > 1:
                shape = shape_of(sum(segments.values()), columns)
                return self._stored(fused, member, shape).split(list(segments.values()))
        return super().find(segments, columns)

    def tensor(self, name: str, shape: Shape) -> Tensor:
        source, member = self._gguf_naming.source(name, self.arrays)
        shape = with_blocks_transposed(shape, source.transposed_blocks)
        if self.naming.source(name).has_integers:
            return self.integer_tensor(source.name, shape)
        rows = source.total_rows or shape[0]
        tensor = self._stored(source.name, member, (rows,) if len(shape) == 1 else (rows, shape[1]))
        tensor = _restored(tensor, source)
        if tensor.rows != shape[0]:
            raise self.arrays.misshapen(tensor.origin, f"one with {shape[0]} rows for {name}")
        if source.transposed_blocks:
            tensor = tensor.with_blocks_transposed(source.transposed_blocks, shape[-1])
        return tensor.with_unit_rows() if self.naming.source(name).has_unit_rows else tensor

    def _stored(self, name: str, member: int | None, shape: Shape) -> Tensor:
        array = self.arrays.take(name, FLOATS if len(shape) == 1 else MATRIX_TYPES)
        if member is not None:
            array = self.arrays.member(array, member)
        # llama.cpp drops and adds axes of one, and may keep an axis for heads, groups or taps.
        fits = len(shape) == 1 or array.shape[-1] == shape[-1]
        if not fits or math.prod(array.shape) != math.prod(shape):
            raise self.arrays.misshapen(array, str(shape))
        tensor = stored_tensor(replace(array, shape=shape))
        if self._gguf_naming.permutes_rows(name):
            tensor = tensor.picked(self._gguf_naming.stored_rows(name, shape[0]))
        return with_stored_scale(self.arrays, tensor, name, member, self._planned_scales)

    def finish(self) -> None:
        if further := self._config.get("num_nextn_predict_layers"):
            first = self._config["num_hidden_layers"]
            layers = "|".join(map(str, range(first, first + further)))
            self.arrays.skip_all(lambda name: re.match(rf"blk\.({layers})\.", name) is not None)


def _restored(tensor: Tensor, source: GgufTensor) -> Tensor:
    """Undoes what the converter did."""

    def restore(values: F32) -> F32:
        if source.is_negative_exp:
            if not (values <= 0).all():
                raise damaged(tensor.origin.path, f"{source.name} holds values above zero")
            values = np.log(np.maximum(-values, np.finfo(np.float32).tiny))
        return (values - np.float32(source.offset)) / np.float32(source.scale)

    if source.rows is not None:
        tensor = tensor.picked(source.rows)
    if source.changes_values:
        tensor = tensor.changed(restore, FLOATS["f16" if tensor.format.fields else "f32"])
    if source.columns is not None:
        tensor = replace(tensor, order=np.argsort(source.columns).astype(np.int32))
    return tensor
