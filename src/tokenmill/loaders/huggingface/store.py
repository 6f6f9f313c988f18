"""Finds a plan's weights in safetensors, by the family's `Naming`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.arrays import I32
from tokenmill.ir.naming import Naming, Pick, Source
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.scaled import checked_group
from tokenmill.loaders.tensors import (
    Shape,
    Tensor,
    TensorStore,
    float_tensor,
    with_blocks_transposed,
)
from tokenmill.quant.formats import FLOATS, CodeType, Field, FieldType, Format
from tokenmill.system.tracked import TrackedDict

_EXPERT = re.compile(
    r"(?P<stack>.*\.experts)\.(?P<number>\d+)\.(?P<layer>gate|up|down)_proj\.(?P<kind>weight|bias)"
)
# Most keys of a quantization say how its codes were found, and the tensors show the rest. These
# ask for a step around each product, or for another order of the same tensors.
_OTHER_ARITHMETIC = re.compile(
    "rotat|hadamard|quarot|spinquant|transform(?!ers)|online|adapter|marlin|bitblas|sparsity|permut"
)


class SafetensorsStore(TensorStore):
    """Reads float tensors. A subclass for each quantization method reads its layers too."""

    def __init__(self, arrays: ArrayCatalog, settings: Mapping[str, Any], origin: Path) -> None:
        super().__init__(arrays, settings)
        self._settings = TrackedDict(settings)
        self._origin = origin
        self._check_settings()
        for key, value in settings.items():
            if value and key not in self._settings.read and _OTHER_ARITHMETIC.search(key):
                raise ModelLoadError(
                    f"{origin}: the quantization's {key} {repr(value)[:80]} is not supported. "
                    "Use a copy of the model without it."
                )

    def adopt(self, naming: Naming) -> None:
        if naming.aliases != self.naming.aliases:  # A model may be planned again.
            self.arrays.rename(naming.usual_name)
        super().adopt(naming)

    def has(self, name: str) -> bool:
        return self.naming.source(name).name in self.arrays

    def tensor(self, name: str, shape: Shape) -> Tensor:
        source = self._in_stack(self.naming.source(name), shape[0])
        shape = with_blocks_transposed(shape, source.transposed_blocks)
        if source.has_integers:
            return self.integer_tensor(source.name, shape)
        if source.pick is not None:
            shape = (source.pick.total,) if len(shape) == 1 else (source.pick.total, shape[1])
        tensor = self._stored(source, source.name, shape)
        for copy in self.arrays.copies_of(source.name):
            tensor = tensor.checked_against(self._stored(source, copy, shape))
        if source.pick is not None:
            tensor = tensor.picked(source.pick.rows())
        if source.transposed_blocks:
            tensor = tensor.with_blocks_transposed(source.transposed_blocks, shape[-1])
        if source.adds_one:
            tensor = tensor.changed(lambda values: values + 1, FLOATS["f32"])
        return tensor.with_unit_rows() if source.has_unit_rows else tensor

    def _stored(self, source: Source, name: str, shape: Shape) -> Tensor:
        found = None
        if len(shape) == 2 and source.member is not None:
            found = self._quantized_member(name, source.member, *shape)
        elif len(shape) == 2 and name.endswith(".weight"):
            found = self._quantized(name.removesuffix(".weight"), *shape)
        if found is not None:
            return found
        array = self.arrays.take(name, FLOATS)
        if source.member is not None:
            array = self.arrays.member(array, source.member)
        stored_shape = shape[::-1] if source.is_transposed else shape
        tensor = float_tensor(self.arrays.flattened(array, stored_shape), source.is_transposed)
        if not source.has_channels_last:
            return tensor
        columns = np.arange(shape[-1]).reshape(-1, array.shape[-1]).T.ravel()
        return tensor.changed(lambda rows: rows.take(columns, axis=1), tensor.format)

    def _in_stack(self, source: Source, rows: int) -> Source:
        """Newer checkpoints keep all the experts of a layer in two tensors."""
        match = _EXPERT.fullmatch(source.name)
        if match is None or not any(
            f"{match['stack']}.gate_up_proj{ending}" in self.arrays for ending in ("", "_blocks")
        ):
            return source
        layout, is_bias = self.naming.expert_stacks, match["kind"] == "bias"
        if layout == "by their shapes":
            layout = "transposed" if self._is_transposed(match["stack"]) else "plain"
        stored = "down_proj" if match["layer"] == "down" else "gate_up_proj"
        name = f"{match['stack']}.{stored}{'_bias' if is_bias else ''}"
        run = 1 if layout == "transposed and interleaved" else rows
        half = Pick(run if match["layer"] == "up" else 0, run, 2 * run, 2 * rows)
        pick = None if match["layer"] == "down" else half
        return Source(name, pick, int(match["number"]), layout != "plain" and not is_bias)

    def _is_transposed(self, stack: str) -> bool:
        """Transposed, the shapes are [expert, hidden, 2 * width] and [expert, width, hidden]."""
        gate_up, down = (
            self.arrays.look(f"{stack}.{own}_proj").shape for own in ("gate_up", "down")
        )
        return gate_up[1:2] == down[2:]

    def _check_settings(self) -> None:
        """Raises if the quantization settings ask for what the subclass cannot read."""
        return

    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        """The linear layer's weight of [rows, columns], or None if it is stored as floats."""
        return None

    def _quantized_member(self, stack: str, member: int, rows: int, columns: int) -> Tensor | None:
        """The same for one expert of a stacked tensor."""
        return None

    def _require(self, key: str, default: str, supported: tuple[str, ...]) -> str:
        value = str(self._settings.get(key) or default).lower()
        if value not in supported:
            raise ModelLoadError(
                f"{self._origin}: the {key} {value!r} is not supported. "
                f"Use a copy of the model with {' or '.join(supported)}."
            )
        return value

    def _group_size(self, scales: StoredArray, groups: int, columns: int, declared: object) -> int:
        """Layers may differ from what the settings declare, so the number of groups decides."""
        if type(declared) is int and declared > 0 and -(-columns // declared) == groups:
            size = declared
        elif groups > 0 and columns % groups == 0:
            size = columns // groups
        else:
            raise self.arrays.misshapen(scales, f"one that divides {columns} inputs into groups")
        return checked_group(scales, size, columns)

    def _column_order(self, name: str, columns: int, group: int) -> I32 | None:
        """Act-order gives each input a group. Sorting the inputs makes the groups consecutive."""
        if name not in self.arrays:
            return None
        array = self.arrays.take(name, ["i32"], (columns,))
        groups = array.read()
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], np.arange(columns) // group):
            raise ModelLoadError(
                f"{array} does not put {group} inputs into each group. {self.arrays.mismatch}"
            )
        return None if np.array_equal(order, np.arange(columns)) else order

    def _scales(self, name: str) -> StoredArray:
        scales = self.arrays.take(name, FLOATS)
        if len(scales.shape) != 2:
            raise self.arrays.misshapen(scales, "that of a matrix")
        return scales


def grouped_format(
    name: str, bits: int, scales: StoredArray, group: int, has_zeros: bool
) -> Format:
    zero = Field(cast(FieldType, f"u{bits}"), group) if has_zeros else None
    scale = Field(cast(FieldType, scales.dtype), group)
    return Format(f"{name} {bits}-bit", cast(CodeType, f"u{bits}"), scale, zero=zero)
