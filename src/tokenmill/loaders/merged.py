"""A model's tensors with an adapter merged in, or with more rows for the tokens that one adds."""

import logging
from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokenmill.ir.arrays import F32
from tokenmill.loaders.huggingface.peft import Adapter, Change
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore
from tokenmill.quant.formats import FLOATS, Matrix, in_input_order, numpy_type

logger = logging.getLogger(__name__)


class MergedStore(TensorStore):
    """`found` has what the base's own plan took from `base`, and a tied head under its name."""

    def __init__(
        self, base: TensorStore, found: Mapping[str, Tensor], adapter: Adapter | None
    ) -> None:
        super().__init__(base.arrays, (base.settings, adapter and adapter.digest()))
        self._base = base
        self._found = found
        self._adapter = adapter
        self.adapter_folders: list[Path] = [
            *(base.adapter_folders if isinstance(base, MergedStore) else ()),
            *([] if adapter is None else [adapter.folder]),
        ]
        self._widened: set[str] = set()

    @property
    def stored_names(self) -> Container[str]:
        return self._base.stored_names

    def has(self, name: str) -> bool:
        """No tensor is stored twice: the base's copies are already checked."""
        return False

    def tensor(self, name: str, shape: Shape) -> Tensor:
        columns = shape[1] if len(shape) == 2 else None
        change = self._adapter.change(name, shape[0], columns) if self._adapter else Change()
        tensor = change.saved or self._found.get(name) or self._base.tensor(name, shape)
        if tensor.format.fields and (change.tokens or change.factors):
            self._widened.add(tensor.format.name)
        return merged(resized(tensor, shape[0]), change)

    def finish(self) -> None:
        if self._adapter is not None:
            self._adapter.finish()
        if self._widened:
            logger.warning(
                "The base model is quantized (%s), and the layers that the adapter changes take 16 "
                "bits a weight. To save memory, set quantization, or give the adapter as lora.",
                ", ".join(sorted(self._widened)),
            )


def resized(tensor: Tensor, rows: int) -> Tensor:
    """Added rows repeat the last one, which keeps any quantized format."""
    if rows <= tensor.rows:
        return replace(tensor, rows=rows)
    return tensor.picked(np.minimum(np.arange(rows), tensor.rows - 1).tolist())


def floats(tensor: Tensor, start: int, stop: int) -> F32:
    return in_input_order(tensor.read(start, stop).dequantize(), tensor.order)


def merged(tensor: Tensor, change: Change) -> Tensor:
    """The tensor with the change's tokens and factors."""
    if change.tokens is None and change.factors is None:
        return tensor
    # bfloat16 would round away much of a small change.
    format = FLOATS["f32" if tensor.format.codes == "f32" else "f16"]

    def read(start: int, stop: int) -> Matrix:
        values = floats(tensor, start, stop).copy()
        if change.tokens is not None:
            places = np.array(change.tokens[0], np.intp)
            is_here = (start <= places) & (places < stop)
            values[places[is_here] - start] = change.tokens[1][is_here]
        if change.factors is not None:
            values += change.factors[1][start:stop] @ change.factors[0]
        return Matrix(format, values.astype(numpy_type(format.codes)))

    return Tensor(tensor.origin, tensor.rows, format, read)
