"""The tensors of a GGUF text model together with those of its vision tower."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from tokenmill.contracts.layouts import GgufTensor
from tokenmill.ir.naming import Naming
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.gguf.decoding import MATRIX_TYPES, stored_tensor
from tokenmill.loaders.gguf.store import GgufStore, restored
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore, shape_of, with_blocks_transposed
from tokenmill.quant.formats import FLOATS

_TOWER = ("vision.", "projector.")
_LAYER = re.compile(r"^vision\.encoder\.layers\.\d+\.")


class TowerStore(TensorStore):
    def __init__(
        self, text: GgufStore, tower: Mapping[str, StoredArray], changes: Mapping[str, GgufTensor]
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
        change = self._changes.get(_LAYER.sub("", name), GgufTensor(name))
        shape = with_blocks_transposed(shape, change.transposed_blocks)
        tensor = restored(self._stored(name, shape), change)
        if change.transposed_blocks:
            return tensor.with_blocks_transposed(change.transposed_blocks, shape[-1])
        return tensor

    def finish(self) -> None:
        self._text.finish()

    def _stored(self, name: str, shape: Shape) -> Tensor:
        """A convolution's kernel, or a table for each axis, has more axes in the file."""
        is_plain = len(shape) == 2 and self.arrays.look(name).shape == shape
        array = self.arrays.take(name, MATRIX_TYPES if is_plain else FLOATS)
        is_transposed = len(array.shape) == len(shape) == 2 and not is_plain
        if is_transposed or math.prod(array.shape) != math.prod(shape):
            raise self.arrays.misshapen(array, str(shape))
        return stored_tensor(replace(array, shape=shape))
