"""FP8, ModelOpt and compressed-tensors. All keep [outputs, inputs] beside a tensor of scales."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.huggingface.float4 import FLOAT4_BYTES, FLOAT4_SCALES, float4_tensor
from tokenmill.loaders.huggingface.store import SafetensorsStore, grouped_format
from tokenmill.loaders.scaled import (
    POWERS_OF_TWO,
    SMALL_FLOATS,
    ScaleGrid,
    scale_grid,
    small_float_tensor,
    with_global_scale,
)
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.bits import Bytes, unpack_bits
from tokenmill.quant.formats import FLOATS, Matrix
from tokenmill.quant.recipes import NVFP4

# For engines that quantize activations or the cache with fixed scales. Ours finds its own.
_ACTIVATION_TENSORS = (
    *(".input_scale", ".input_zero_point", ".output_scale", ".output_zero_point"),
    *(".activation_scale", ".input_scale_ub", ".kv_scale", ".q_scale", ".k_scale", ".v_scale"),
    *(".k_zero_point", ".v_zero_point", ".prob_scale", ".input_global_scale", ".qscale_act"),
    *(
        ".gate_up_proj_activation_scale",
        ".down_proj_activation_scale",
        "_proj.k_bias",
        "_proj.v_bias",
    ),
)
# Despite its name, the first multiplies too. DeepSeek V4 has the second, and Mistral the third.
_SCALE_NAMES = ("weight_scale_inv", "scale", "qscale_weight", "weight_scale")
_CODE_TYPES = (*SMALL_FLOATS, *FLOAT4_BYTES)
_FP8_SCALES = (*FLOATS, *POWERS_OF_TWO)
_MX_BLOCK = [1, 32]
_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
)


class Fp8Store(SafetensorsStore):
    """8-bit floats, and the 4-bit ones that such checkpoints may have, as DeepSeek V4's experts."""

    _global_scale = "weight_scale_2"
    _global_scale_divides = False

    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        if self.arrays.look(f"{layer}.weight").dtype in FLOATS:
            return None
        codes = self.arrays.take(f"{layer}.weight", _CODE_TYPES)
        owners = (layer, layer.partition(".shard_")[0])  # The shards of a table may share a scale.
        names = (f"{owner}.{ending}" for owner in owners for ending in _SCALE_NAMES)
        name = next((name for name in names if name in self.arrays), f"{layer}.weight_scale")
        tensor = self._small_floats(codes, self._take_scales(name, codes), rows, columns)
        return self._globally_scaled(tensor, layer)

    def _quantized_member(self, stack: str, member: int, rows: int, columns: int) -> Tensor | None:
        if self.arrays.look(stack).dtype in FLOATS:
            return None
        codes = self.arrays.take(stack, _CODE_TYPES)
        scales = self._take_scales(f"{stack}_scale_inv", codes)
        codes, scales = self.arrays.member(codes, member), self.arrays.member(scales, member)
        return self._small_floats(codes, scales, rows, columns)

    def _take_scales(self, name: str, codes: StoredArray) -> StoredArray:
        return self.arrays.take(name, _FP8_SCALES if codes.dtype in SMALL_FLOATS else FLOAT4_SCALES)

    def _small_floats(
        self, codes: StoredArray, scales: StoredArray, rows: int, columns: int
    ) -> Tensor:
        if codes.dtype not in SMALL_FLOATS:
            return float4_tensor(self.arrays, codes, scales, rows, columns)
        if codes.shape != (rows, columns):
            raise self.arrays.misshapen(codes, str((rows, columns)))
        grid = scale_grid(self.arrays, scales, rows, columns, self._blocks())
        return small_float_tensor(codes, grid)

    def _globally_scaled(self, tensor: Tensor, layer: str) -> Tensor:
        """NVFP4's own scales have few bits, so each tensor has one more."""
        if tensor.format != NVFP4:
            return tensor
        scale = self.arrays.take(f"{layer}.{self._global_scale}", FLOATS)
        if math.prod(scale.shape) != 1:
            raise self.arrays.misshapen(scale, "that of one number")
        return with_global_scale(tensor, scale, self._global_scale_divides)

    def _blocks(self) -> Iterator[object]:
        yield self._settings.get("weight_block_size")
        yield _MX_BLOCK

    def finish(self) -> None:
        self.arrays.skip_all(lambda name: name.endswith(_ACTIVATION_TENSORS))


class ModelOptStore(Fp8Store):
    """NVIDIA's Model Optimizer."""

    def _check_settings(self) -> None:
        layers = self._settings.get("quantized_layers")
        owners = [self._settings, *(layers.values() if isinstance(layers, dict) else ())]
        for owner in owners:
            algorithm = owner.get("quant_algo") if isinstance(owner, dict) else owner
            if str(algorithm).upper() not in (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION", "NONE"):
                raise ModelLoadError(
                    f"{self._origin}: the quant_algo {algorithm!r} is not supported. "
                    f"Use a copy of the model with one of {', '.join(_MODELOPT_ALGORITHMS)}."
                )

    def _blocks(self) -> Iterator[object]:
        yield [128, 128]
        yield from super()._blocks()


class CompressedStore(Fp8Store):
    _global_scale = "weight_global_scale"
    _global_scale_divides = True

    def _check_settings(self) -> None:
        self._require("format", "dense", (*_LAYOUTS, "mixed-precision"))
        if any(scheme.get("num_bits") not in (4, 8) for scheme in self._schemes()):
            raise ModelLoadError(
                f"{self._origin}: its num_bits is not supported. Use a model with 4 or 8."
            )
        sparsity = self._settings.get("sparsity_config") or {}
        is_sparse = not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense"
        if is_sparse or self._settings.get("transform_config"):
            raise ModelLoadError(
                f"{self._origin}: sparse layouts and transforms are not supported. "
                "Use a copy of the model without them."
            )

    def _schemes(self) -> list[Mapping[str, Any]]:
        groups = self._settings.get("config_groups")
        members = groups.values() if isinstance(groups, dict) else ()
        schemes = (group.get("weights") for group in members if isinstance(group, dict))
        return [scheme for scheme in schemes if isinstance(scheme, dict)]

    def _blocks(self) -> Iterator[object]:
        for scheme in self._schemes():
            yield scheme.get("block_structure")
            yield [1, scheme.get("group_size")]

    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        if f"{layer}.weight_packed" in self.arrays:
            return self._packed(layer, rows, columns)
        if self.arrays.look(f"{layer}.weight").dtype != "i8":
            return super()._quantized(layer, rows, columns)
        array = self.arrays.take(f"{layer}.weight", ["i8"], (rows, columns))
        return self._integers(
            layer, array, 8, columns, lambda own: array.read_bytes(own) ^ np.uint8(0x80)
        )

    def _packed(self, layer: str, rows: int, columns: int) -> Tensor:
        words = self.arrays.take(f"{layer}.weight_packed", ["i32", "u8"])
        self.arrays.skip(f"{layer}.weight_shape")
        if words.dtype == "u8":
            scales = self._take_scales(f"{layer}.weight_scale", words)
            return self._globally_scaled(self._small_floats(words, scales, rows, columns), layer)
        for bits in (4, 8):
            is_declared = any(scheme.get("num_bits") == bits for scheme in self._schemes())
            if is_declared and words.shape == (rows, -(-columns * bits // 32)):
                break
        else:
            raise self.arrays.misshapen(words, f"that of {rows} by {columns} codes of 4 or 8 bits")
        return self._integers(
            layer, words, bits, columns, lambda own: unpack_bits(words.read_bytes(own), bits)
        )

    def _integers(
        self,
        layer: str,
        array: StoredArray,
        bits: int,
        columns: int,
        codes: Callable[[slice], Bytes],
    ) -> Tensor:
        rows = array.shape[0]
        scales = self.arrays.take(f"{layer}.weight_scale", FLOATS)
        grid = scale_grid(self.arrays, scales, rows, columns, self._blocks())
        order = self._column_order(f"{layer}.weight_g_idx", columns, grid.group)
        zeros = self._zero_points(f"{layer}.weight_zero_point", grid, bits)
        format = grouped_format("compressed", bits, grid.array, grid.group, zeros is not None)

        def read(start: int, stop: int) -> Matrix:
            fields = {"scale": grid.scales(start, stop)}
            if zeros is not None:
                fields["zero"] = zeros()[grid.rows_of(start, stop)]
            own = codes(slice(start, stop))[:, :columns]
            return Matrix(format, own if order is None else own.take(order, axis=1), fields)

        return Tensor(array, rows, format, read, order)

    def _zero_points(self, name: str, grid: ScaleGrid, bits: int) -> Callable[[], Bytes] | None:
        """Reads the zero points, which are stored signed, and packed along the outputs."""
        if name not in self.arrays:
            if self._schemes() and not any(s.get("symmetric", True) for s in self._schemes()):
                self.arrays.look(name)
            return None
        height, groups = grid.shape
        if self.arrays.look(name).dtype == "i8":
            signed = self.arrays.take(name, ["i8"], grid.array.shape)
            return lambda: (
                signed.read().view(np.uint8).reshape(grid.shape) + np.uint8(1 << (bits - 1))
            )
        words = self.arrays.take(name, ["i32"], (-(-height * bits // 32), groups))
        return lambda: unpack_bits(np.ascontiguousarray(words.read().T).view(np.uint8), bits).T
