"""The tensors of a GGUF file."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.loaders.gguf.naming import stored_name, stored_rows
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore, shape_of
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import FLOATS, Format, Matrix, numpy_type

logger = logging.getLogger(__name__)

_FUSED_NAMES = {".attn_q.": ".attn_qkv.", ".ffn_gate.": ".ffn_up."}
_QUANTIZED = [kind.name for kind in GGMLQuantizationType if "Q" in kind.name or "FP4" in kind.name]


class GgufStore(TensorStore):
    def __init__(self, arrays: ArrayCatalog, config: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self._config = config
        self._widened: set[str] = set()

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        first, _ = stored_name(next(iter(segments)))
        for apart, together in _FUSED_NAMES.items():
            fused = first.replace(apart, together)
            if first not in self.arrays and fused in self.arrays and len(segments) > 1:
                shape = shape_of(sum(segments.values()), columns)
                return self._stored(fused, None, shape).split(list(segments.values()))
        return super().find(segments, columns)

    def tensor(self, name: str, shape: Shape) -> Tensor:
        tensor = self._stored(*stored_name(name), shape)
        return tensor.with_unit_rows() if self.naming.source(name).has_unit_rows else tensor

    def _stored(self, name: str, member: int | None, shape: Shape) -> Tensor:
        array = self.arrays.take(name, FLOATS if len(shape) == 1 else [*FLOATS, *_QUANTIZED])
        if member is not None:
            array = self.arrays.member(array, member)
        if shape[0] == 1 and array.shape == shape[1:]:  # llama.cpp drops an axis of one row.
            array = replace(array, shape=shape)
        if array.shape != shape:
            raise self.arrays.misshapen(array, str(shape))
        format, decode = self._decoder(array)
        rows = stored_rows(self._config, name, shape[0])
        return Tensor(array, shape[0], format, lambda a, b: decode(array.read_bytes(rows[a:b])))

    def finish(self) -> None:
        if self._widened:
            logger.warning(
                "%s has tensors of the type %s, which are widened to 16 bits a weight. "
                "A K-quant or IQ4 file would be smaller in memory, and faster.",
                self.arrays.location,
                ", ".join(sorted(self._widened)),
            )

    def _decoder(self, array: StoredArray) -> tuple[Format, Callable[[Bytes], Matrix]]:
        if array.dtype in FLOATS:
            format = FLOATS[array.dtype]
            return format, lambda data: Matrix(format, data.view(numpy_type(array.dtype)))
        if kind := BLOCK_TYPES.get(array.dtype):
            return kind.format, kind.read
        self._widened.add(array.dtype)
        return FLOATS["f16"], partial(_widen, array)


def _widen(array: StoredArray, data: Bytes) -> Matrix:
    try:
        with np.errstate(all="ignore"):
            values = quants.dequantize(data, GGMLQuantizationType[array.dtype]).astype(np.float16)
    except NotImplementedError:
        raise ModelLoadError(
            f"{array} has the type {array.dtype}, which is not supported. "
            "Use a file of another quantization."
        ) from None
    return Matrix(FLOATS["f16"], values)
