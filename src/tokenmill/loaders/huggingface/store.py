"""What the quantized layouts share: a linear layer's weight is replaced by several arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from tokenmill.contracts.batch import I32
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.huggingface.named_store import NamedStore
from tokenmill.loaders.scaled import checked_group
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.formats import FLOATS, CodeType, Field, FieldType, Format


class LayerStore(NamedStore):
    """By itself, a model without quantized layers."""

    def __init__(self, arrays: ArrayCatalog, settings: Mapping[str, Any], origin: Path) -> None:
        super().__init__(arrays, settings)
        self._settings = settings
        self._origin = origin
        self._check_settings()

    def _check_settings(self) -> None:
        return

    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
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
