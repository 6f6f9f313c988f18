"""The tensors of a GGUF text model together with those of its vision tower."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tokenmill.contracts.layouts import TowerTensor
from tokenmill.ir.naming import Naming
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.decoding import MATRIX_TYPES, stored_tensor
from tokenmill.loaders.gguf.store import GgufStore
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore, shape_of
from tokenmill.quant.formats import FLOATS, Matrix, numpy_type

_TOWER = ("vision.", "projector.")
_CHANNELS = 3
_LAYER = re.compile(r"^vision\.encoder\.layers\.\d+\.")


class TowerStore(TensorStore):
    def __init__(
        self, text: GgufStore, tower: Mapping[str, StoredArray], changes: Mapping[str, TowerTensor]
    ) -> None:
        """`tower` has the arrays by a plan's names. `ProjectorLayout` describes `changes`."""
        super().__init__(text.arrays.joined(tower), (text.settings, changes))
        self._text = text.with_arrays(self.arrays)
        self._changes = changes

    @property
    def has_vision_tower(self) -> bool:
        return True

    def adopt(self, naming: Naming) -> None:
        super().adopt(naming)
        self._text.adopt(naming)

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        name = next(iter(segments))
        if not name.startswith(_TOWER):
            return self._text.find(segments, columns)
        fused = name.replace(".q_proj.", ".qkv_proj.")
        if name not in self.arrays and fused in self.arrays:
            whole = self.tensor(fused, shape_of(sum(segments.values()), columns))
            return whole.split(list(segments.values()))
        return super().find(segments, columns)

    def tensor(self, name: str, shape: Shape) -> Tensor:
        if not name.startswith(_TOWER):
            return self._text.tensor(name, shape)
        change = self._changes.get(_LAYER.sub("", name), TowerTensor())
        stored = change.name or name
        if f"{stored}.1" in self.arrays:
            return self._with_frames(stored, shape)
        if change.axes:
            return _transposed(self._stored(stored, _matrix_of(change.view)), change, shape)
        tensor = self._stored(stored, shape, change.member)
        return tensor if change.rows is None else tensor.picked(change.rows)

    def finish(self) -> None:
        self._text.finish()

    def _stored(self, name: str, shape: Shape, member: int | None = None) -> Tensor:
        """A convolution's kernel has more axes in the file, and is never quantized."""
        is_matrix = len(shape) == 2 and len(self.arrays.look(name).shape) == 2
        array = self.arrays.take(name, MATRIX_TYPES if is_matrix else FLOATS)
        if member is not None:
            array = self.arrays.member(array, member)
        if (is_matrix and array.shape != shape) or math.prod(array.shape) != math.prod(shape):
            raise self.arrays.misshapen(array, str(shape))
        return stored_tensor(replace(array, shape=shape))

    def _with_frames(self, name: str, shape: Shape) -> Tensor:
        """A kernel over two frames is stored as two, each [out, channel, y, x]."""
        halves = [self._stored(own, (shape[0], shape[-1] // 2)) for own in (name, f"{name}.1")]

        def read(start: int, stop: int) -> Matrix:
            frames = [half.read(start, stop).dequantize() for half in halves]
            both = np.stack([frame.reshape(stop - start, _CHANNELS, -1) for frame in frames], 2)
            return Matrix(FLOATS["f32"], both.reshape(stop - start, -1))

        return Tensor(halves[0].origin, shape[0], FLOATS["f32"], read)


def _matrix_of(view: tuple[int, ...]) -> Shape:
    return view[0], math.prod(view[1:])


def _transposed(tensor: Tensor, change: TowerTensor, shape: Shape) -> Tensor:
    """Quantization groups run along rows, so a quantized tensor becomes half floats."""
    if math.prod(change.view) != math.prod(shape):
        raise damaged(tensor.origin.path, f"{tensor.origin.name} does not have the shape {shape}")
    format = FLOATS.get(tensor.format.codes, FLOATS["f16"])
    keeps_rows = change.axes[0] == 0 and change.view[0] == shape[0]

    def read(start: int, stop: int) -> Matrix:
        first, end = (start, stop) if keeps_rows else (0, tensor.rows)
        values = tensor.read(first, end).dequantize().reshape(-1, *change.view[1:])
        rows = values.transpose(change.axes).reshape(-1, math.prod(shape[1:]))
        own = rows[start - first : stop - first]
        return Matrix(format, own.astype(numpy_type(format.codes), order="C"))

    return Tensor(tensor.origin, shape[0], format, read)
