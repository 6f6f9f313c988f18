"""The tensors of an MLC folder, which are fused and may be quantized."""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.ir.arrays import F32
from tokenmill.ir.naming import Naming, Pick, Source
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.huggingface.awq import AwqStore
from tokenmill.loaders.mlc.faster_transformer import faster_transformer_tensor
from tokenmill.loaders.mlc.layouts import MlcLayout
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE, Shard
from tokenmill.loaders.scaled import SMALL_FLOATS, scale_grid, small_float_tensor
from tokenmill.loaders.tensors import Shape, Tensor, shape_of
from tokenmill.quant.formats import FLOATS, CodeType, Field, FieldType, Format, Matrix

_GROUP_WORDS = 4
_AWQ_GROUP = 128
_WEIGHT_ENDINGS = ("", ".weight", ".q_weight", ".qweight")
# These two match stored modules, and the next two a plan's tensors.
_LOOKUP = re.compile(r"(embed_tokens|embed_in|embeddings?|w[tp]e)$")
_STACKED = re.compile(r"(?P<stack>.*\.experts)\.\d+\..*")
_VOCABULARY = re.compile(r".*(embed_tokens|word_embeddings|rwkv\.embeddings|head)\.(weight|bias)")
_RWKV_OUTPUT = re.compile(r"rwkv\.blocks\.(\d+)\.(attention\.output|feed_forward\.value)\.weight")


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
    "q4f16_ft": Grouping(4, is_transposed=False),  # Of its embeddings and its head.
    "q4f16_autoawq": None,
    **dict.fromkeys(("e5m2_e5m2_f16", "e4m3_e4m3_f16", "e4m3_e4m3_f16_max_calibrate")),
    "fp8_e4m3fn_bf16_block_scale": None,
    "fp8_e4m3fn_bf16_block_scale_static_activation": None,
}


class MlcStore(AwqStore):
    """Under the names of its layout, an MLC folder is the family's safetensors, further fused."""

    def __init__(
        self,
        arrays: ArrayCatalog,
        layout: MlcLayout,
        shards: Sequence[Shard],
        scheme: str,
        model_config: Mapping[str, Any],
    ) -> None:
        """`model_config` describes the stored tensors, with all the rows of their vocabulary."""
        super().__init__(arrays, {"group_size": _AWQ_GROUP}, arrays.location / MLC_CONFIG_FILE)
        self._block = model_config.get("weight_block_size") or [128, 128]
        self._vocabulary_rows = model_config.get("vocab_size", 0)
        self._rescale_every = model_config.get("rescale_every")
        self._is_rwkv5 = model_config.get("model_type") == "rwkv5"
        places = [(a.name, a.offset, a.shape, a.dtype) for shard in shards for a in shard.arrays]
        self.settings = (scheme, self._block, self._rescale_every, places)
        self._layout = layout
        self._scheme = scheme
        self._unchecked = list(shards)
        self._checking = threading.Lock()  # Tensors are read on several threads.

    def adopt(self, naming: Naming) -> None:
        super().adopt(self._layout.naming(naming))

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        sources = [self.naming.source(name) for name in segments]
        if len(segments) == 1 or self._holds(self._in_stack(sources[0], 1).name):
            return super().find(segments, columns)
        sizes = {
            source.name: source.pick.total if source.pick else rows
            for source, rows in zip(sources, segments.values(), strict=True)
        }
        parent, _, kind = sources[0].name.rsplit(".", 2)
        is_gated = len(sizes) == 2
        name = f"{parent}.{'gate_up_proj' if is_gated else 'qkv_proj'}.{kind}"
        if not self._holds(name):
            return super().find(segments, columns)
        order = list(sizes)[:: -1 if is_gated and self._layout.has_up_first else 1]
        fused = self._stored(Source(name), name, shape_of(sum(sizes.values()), columns))
        parts = dict(zip(order, fused.split([sizes[part] for part in order]), strict=True))
        return [
            parts[source.name].picked(source.pick.rows()) if source.pick else parts[source.name]
            for source in sources
        ]

    def tensor(self, name: str, shape: Shape) -> Tensor:
        if _VOCABULARY.fullmatch(name):  # The rows past the active vocabulary are left out.
            stored = shape_of(self._vocabulary_rows, shape[1] if len(shape) == 2 else None)
            return replace(super().tensor(name, stored), rows=shape[0])
        tensor = super().tensor(name, shape)
        if self._is_rwkv5 and name.endswith(".time_decay"):
            return tensor.changed(_log_rate, FLOATS["f32"])
        if type(self._rescale_every) is int and (match := _RWKV_OUTPUT.fullmatch(name)):
            # MLC halves RWKV's residual stream every few layers, to keep it within float16.
            return _multiplied(tensor, 2.0 ** (int(match[1]) // self._rescale_every))
        return tensor

    def finish(self) -> None:
        self.arrays.skip_all(self.naming.is_ignored)

    def _holds(self, name: str) -> bool:
        layer = name.removesuffix(".weight")
        return any(layer + ending in self.arrays for ending in _WEIGHT_ENDINGS)

    def _in_stack(self, source: Source, rows: int) -> Source:
        match = _STACKED.fullmatch(source.name)
        if match is None or f"{match['stack']}.gate_up_proj.q_weight" not in self.arrays:
            return super()._in_stack(source, rows)
        number, layer, _ = source.name.rsplit(".", 3)[1:]
        if layer == "down_proj":
            return Source(f"{match['stack']}.down_proj", member=int(number))
        half = Pick(rows if layer == "up_proj" else 0, rows, 2 * rows, 2 * rows)
        return Source(f"{match['stack']}.gate_up_proj", half, int(number))

    def _stored(self, source: Source, name: str, shape: Shape) -> Tensor:
        tensor = super()._stored(source, name, shape)

        def read(start: int, stop: int) -> Matrix:
            # Not at once, so that a start from the packed cache reads no shard.
            with self._checking:
                while self._unchecked:
                    self._unchecked[-1].check_content()
                    self._unchecked.pop()
            return tensor.read(start, stop)

        return replace(tensor, read=read)

    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        if f"{layer}.qweight" in self.arrays:
            return super()._quantized(layer, rows, columns)
        return self._coded(layer, None, rows, columns)

    def _quantized_member(self, stack: str, member: int, rows: int, columns: int) -> Tensor | None:
        return self._coded(stack, member, rows, columns)

    def _coded(self, layer: str, member: int | None, rows: int, columns: int) -> Tensor | None:
        arrays, weight = self.arrays, f"{layer}.weight" if member is None else layer
        arrays.skip(f"{layer}.q_calibration_scale", f"{layer}.activation_scale")
        if f"{layer}.q_weight" in arrays:
            codes_name, scales_name = f"{layer}.q_weight", f"{layer}.q_scale"
        elif f"{layer}.weight_scale_inv" in arrays:
            codes_name, scales_name = weight, f"{layer}.weight_scale_inv"
        else:
            return None
        if self._scheme == "q4f16_ft" and arrays.look(codes_name).dtype == "i8":
            return faster_transformer_tensor(arrays, layer, rows, columns)
        if (grouping := SCHEMES[self._scheme]) is not None:
            return self._grouped(layer, member, rows, columns, grouping)
        codes = self._take(codes_name, member, SMALL_FLOATS, (rows, columns))
        if self._scheme.startswith("e5m2"):
            return small_float_tensor(codes, None)
        scales = arrays.take(scales_name, FLOATS)
        if member is not None and len(scales.shape) > 1:  # Or else all experts share one.
            scales = arrays.member(scales, member)
        return small_float_tensor(codes, scale_grid(arrays, scales, rows, columns, [self._block]))

    def _take(
        self, name: str, member: int | None, dtypes: Collection[str], shape: tuple[int, ...]
    ) -> StoredArray:
        array = self.arrays.take(name, dtypes)
        if member is not None:
            array = self.arrays.member(array, member)
        if array.shape != shape:
            raise self.arrays.misshapen(array, str(shape))
        return array

    def _grouped(
        self, layer: str, member: int | None, rows: int, columns: int, grouping: Grouping
    ) -> Tensor:
        bits, group = grouping.bits, _GROUP_WORDS * grouping.word_codes
        groups = -(-columns // group)
        is_transposed = grouping.is_transposed and member is None and not _LOOKUP.search(layer)
        direction = -1 if is_transposed else 1
        mask = np.uint32((1 << bits) - 1)
        words = self._take(
            f"{layer}.q_weight", member, ["i32"], (rows, _GROUP_WORDS * groups)[::direction]
        )
        scales = self._take(f"{layer}.q_scale", member, FLOATS, (rows, groups)[::direction])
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


def _log_rate(decay: F32) -> F32:
    """MLC stores RWKV-5's decay as exp(-exp(log rate))."""
    limits = np.finfo(np.float32)
    log_rate: F32 = np.log(-np.log(np.clip(decay, limits.tiny, 1 - limits.epsneg)))
    return log_rate


def _multiplied(tensor: Tensor, factor: float) -> Tensor:
    """By a power of two, which is exact in the tensor's own format."""
    if tensor.format.scale is None:
        return tensor.changed(lambda values: values * np.float32(factor), tensor.format)

    def read(start: int, stop: int) -> Matrix:
        matrix = tensor.read(start, stop)
        scale = matrix.fields["scale"]
        scale = (scale.astype(np.float32) * factor).astype(scale.dtype)
        return replace(matrix, fields={**matrix.fields, "scale": scale})

    return replace(tensor, read=read)
