"""compressed-tensors and FP8. Both keep a weight as [outputs, inputs], beside `weight_scale`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.huggingface.store import LayerStore, grouped_format
from tokenmill.loaders.scaled import SMALL_FLOATS, ScaleGrid, scale_grid, small_float_tensor
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.bits import Bytes, unpack_bits
from tokenmill.quant.formats import FLOATS, Matrix

# For engines that quantize activations or the cache with fixed scales. Ours finds its own.
_ACTIVATION_TENSORS = (
    *(".input_scale", ".input_zero_point", ".output_scale", ".output_zero_point"),
    *(".activation_scale", ".input_scale_ub", ".kv_scale", ".q_scale", ".k_scale", ".v_scale"),
    *(".k_zero_point", ".v_zero_point", ".prob_scale"),
)
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Fp8Store(LayerStore):
    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        if self.arrays.look(f"{layer}.weight").dtype not in SMALL_FLOATS:
            return None
        codes = self.arrays.take(f"{layer}.weight", SMALL_FLOATS, (rows, columns))
        # Despite its name, this one multiplies too.
        inverse = f"{layer}.weight_scale_inv"
        name = inverse if inverse in self.arrays else f"{layer}.weight_scale"
        return small_float_tensor(codes, self._grid(name, rows, columns))

    def _grid(self, name: str, rows: int, columns: int) -> ScaleGrid:
        return scale_grid(
            self.arrays, self.arrays.take(name, FLOATS), rows, columns, self._blocks()
        )

    def _blocks(self) -> Iterator[object]:
        yield self._settings.get("weight_block_size")

    def finish(self) -> None:
        self.arrays.skip_all(lambda name: name.endswith(_ACTIVATION_TENSORS))


class CompressedStore(Fp8Store):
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
        words = self.arrays.take(f"{layer}.weight_packed", ["i32"])
        self.arrays.skip(f"{layer}.weight_shape")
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
        grid = self._grid(f"{layer}.weight_scale", rows, columns)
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
        """They count from the middle code. As words, they are packed along the outputs."""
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
