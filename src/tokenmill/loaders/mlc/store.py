"""The tensors of an MLC folder, which are fused and may be quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.mlc.shards import Shard
from tokenmill.loaders.scaled import SMALL_FLOATS, scale_grid, small_float_tensor
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore, float_tensor, shape_of
from tokenmill.quant.formats import FLOATS, CodeType, Field, FieldType, Format, Matrix

_GROUP_WORDS = 4
_FUSED_NAMES = {"q_proj": ("qkv_proj", "c_attn"), "gate_proj": ("gate_up_proj",)}
_EMBEDDING = "model.embed_tokens"
_VOCABULARY_TENSORS = (f"{_EMBEDDING}.weight", "lm_head.weight")


@dataclass(frozen=True)
class Grouping:
    bits: int
    is_transposed: bool

    @property
    def word_codes(self) -> int:
        return 32 // self.bits


SCHEMES: dict[str, Grouping | None] = {
    **dict.fromkeys(("q0f16", "q0bf16", "q0f32")),
    "q3f16_0": Grouping(3, is_transposed=True),
    "q3f16_1": Grouping(3, is_transposed=False),
    **dict.fromkeys(("q4f16_0", "q4bf16_0"), Grouping(4, is_transposed=True)),
    **dict.fromkeys(
        ("q4f16_1", "q4f16_2", "q4bf16_1", "q4f32_1"), Grouping(4, is_transposed=False)
    ),
    **dict.fromkeys(("e5m2_e5m2_f16", "e4m3_e4m3_f16", "e4m3_e4m3_f16_max_calibrate")),
    "fp8_e4m3fn_bf16_block_scale": None,
    "fp8_e4m3fn_bf16_block_scale_static_activation": None,
}


class MlcStore(TensorStore):
    def __init__(
        self,
        arrays: ArrayCatalog,
        shards: Sequence[Shard],
        scheme: str,
        vocabulary_rows: int,
        block: object,
    ) -> None:
        places = [(a.name, a.offset, a.shape, a.dtype) for shard in shards for a in shard.arrays]
        super().__init__(arrays, (scheme, block, places))
        self._scheme = scheme
        self._vocabulary_rows = vocabulary_rows
        self._block = block
        self._unchecked = list(shards)

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        if len(segments) == 1:
            return super().find(segments, columns)
        parent, first, kind = next(iter(segments)).rsplit(".", 2)
        layers = [f"{parent}.{name}" for name in _FUSED_NAMES[first]]
        stored = (
            n for n in layers if f"{n}.{kind}" in self.arrays or f"{n}.q_{kind}" in self.arrays
        )
        fused = self.tensor(
            f"{next(stored, layers[0])}.{kind}", shape_of(sum(segments.values()), columns)
        )
        return fused.split(list(segments.values()))

    def tensor(self, name: str, shape: Shape) -> Tensor:
        rows = shape[0]
        if name in _VOCABULARY_TENSORS:  # The rows past the active vocabulary are left out.
            shape = (self._vocabulary_rows, shape[-1])
        tensor = self._stored_tensor(name, shape)

        def read(start: int, stop: int) -> Matrix:
            # Not at once, so that a start from the packed cache reads no shard.
            while self._unchecked:
                self._unchecked[-1].check_content()
                self._unchecked.pop()
            return tensor.read(start, stop)

        return replace(tensor, rows=rows, read=read)

    def _stored_tensor(self, name: str, shape: Shape) -> Tensor:
        arrays, layer = self.arrays, name.removesuffix(".weight")
        arrays.skip(f"{layer}.q_calibration_scale", f"{layer}.activation_scale")
        if len(shape) == 1 or not (f"{layer}.q_weight" in arrays or f"{name}_scale_inv" in arrays):
            return float_tensor(arrays.take(name, FLOATS, shape))
        if (grouping := SCHEMES[self._scheme]) is not None:
            return self._grouped(layer, *shape, grouping)
        by_block = f"{layer}.q_weight" not in arrays
        codes = arrays.take(name if by_block else f"{layer}.q_weight", SMALL_FLOATS, shape)
        if self._scheme.startswith("e5m2"):
            return small_float_tensor(codes, None)
        scales = arrays.take(f"{name}_scale_inv" if by_block else f"{layer}.q_scale", FLOATS)
        return small_float_tensor(codes, scale_grid(arrays, scales, *shape, [self._block]))

    def _grouped(self, layer: str, rows: int, columns: int, grouping: Grouping) -> Tensor:
        bits, group = grouping.bits, _GROUP_WORDS * grouping.word_codes
        groups = -(-columns // group)
        is_transposed = grouping.is_transposed and layer != _EMBEDDING
        direction = -1 if is_transposed else 1
        mask = np.uint32((1 << bits) - 1)
        words = self.arrays.take(
            f"{layer}.q_weight", ["u32"], (rows, _GROUP_WORDS * groups)[::direction]
        )
        scales = self.arrays.take(f"{layer}.q_scale", FLOATS, (rows, groups)[::direction])
        scale = Field(cast(FieldType, scales.dtype), group)
        format = Format(self._scheme, cast(CodeType, f"u{bits}"), scale)

        def read_rows(array: StoredArray, start: int, stop: int) -> NDArray[Any]:
            own = slice(start, stop)
            return array.read((slice(None), own)).T if is_transposed else array.read(own)

        def read(start: int, stop: int) -> Matrix:
            # MLC counts from one below the middle code. Mirrored codes and negated scales count
            # from the middle, and give the same products.
            mirrored = ~read_rows(words, start, stop)
            codes = np.empty((*mirrored.shape, grouping.word_codes), np.uint8)
            for place in range(grouping.word_codes):
                codes[:, :, place] = mirrored >> np.uint32(place * bits) & mask
            fields = {"scale": -read_rows(scales, start, stop)}
            return Matrix(format, codes.reshape(stop - start, -1)[:, :columns], fields)

        return Tensor(words, rows, format, read)
