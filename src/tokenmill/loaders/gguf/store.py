"""The tensors of a GGUF file."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.loaders.gguf.naming import TensorNaming
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import FLOATS, Format, Matrix, numpy_type

logger = logging.getLogger(__name__)

_QUANTIZED = [kind.name for kind in GGMLQuantizationType if "Q" in kind.name or "FP4" in kind.name]


class GgufStore(TensorStore):
    def __init__(self, arrays: ArrayCatalog, config: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self._config = config
        self._widened: set[str] = set()

    @cached_property
    def _naming(self) -> TensorNaming:
        return TensorNaming(self._config)

    def tensor(self, name: str, shape: Shape) -> Tensor:
        dtypes = FLOATS if len(shape) == 1 else [*FLOATS, *_QUANTIZED]
        array = self.arrays.take(self._naming.stored_name(name), dtypes, shape)
        format, decode = self._decoder(array)
        rows = self._naming.stored_rows(name, shape[0])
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
        if format := FLOATS.get(array.dtype):
            return format, lambda data: Matrix(
                FLOATS[array.dtype], data.view(numpy_type(array.dtype))
            )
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
