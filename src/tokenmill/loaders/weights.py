"""Matches a checkpoint's tensors to a plan's weights, and quantizes them on request."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import SLAB_ROW_MULTIPLE
from tokenmill.contracts.batch import F32
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.plan import ModelPlan, WeightSpec
from tokenmill.loaders.digest import digest_files
from tokenmill.loaders.safetensors_files import StoredTensor, list_tensors, weight_files
from tokenmill.quant.formats import (
    FLOAT_BYTES,
    INTEGER_BITS,
    FloatFormat,
    FloatMatrix,
    IntegerFormat,
    Matrix,
    WeightFormat,
    float_type,
)
from tokenmill.quant.quantize import QUANTIZER_VERSION, quantize

# Bounds the memory that loading needs beside the packed result.
_SLAB_VALUES = 1 << 20


class CheckpointWeights:
    """A `WeightSource` over safetensors files."""

    def __init__(self, folder: Path, plan: ModelPlan, quantization: IntegerFormat | None) -> None:
        self._folder = folder
        self._specs = plan.weights
        self._quantization = quantization
        self._tensors = list_tensors(folder)
        _check_tensors(folder, plan, self._tensors)

    def digest(self) -> str:
        content = digest_files(weight_files(self._folder))
        if self._quantization is None:
            return content
        return f"{content}/{self._quantization}/{QUANTIZER_VERSION}"

    def format(self, name: str) -> WeightFormat:
        return self._quantization or self._stored_format(self._specs[name])

    def vector(self, name: str) -> F32:
        spec = self._specs[name]
        return self._read(spec, 0, spec.rows).astype(np.float32)

    def slabs(self, name: str) -> Iterator[Matrix]:
        spec = self._specs[name]
        multiples = _SLAB_VALUES // (SLAB_ROW_MULTIPLE * (spec.columns or 1))
        slab_rows = max(1, multiples) * SLAB_ROW_MULTIPLE
        for start in range(0, spec.rows, slab_rows):
            values = self._read(spec, start, min(start + slab_rows, spec.rows))
            self._check_copies(name, start, values)
            if self._quantization is None:
                yield FloatMatrix(values)
                continue
            try:
                yield quantize(values, INTEGER_BITS[self._quantization])
            except ValueError as error:
                raise ModelLoadError(f"{self._folder}: {name} is damaged: {error}.") from None

    def _stored_format(self, spec: WeightSpec) -> FloatFormat:
        dtypes = {self._tensors[name].dtype for name in spec.segments}
        # Only float32 holds a mixture without loss.
        return cast(FloatFormat, dtypes.pop()) if len(dtypes) == 1 else "f32"

    def _read(self, spec: WeightSpec, start: int, stop: int) -> NDArray[Any]:
        dtype = float_type(self._stored_format(spec))
        parts = []
        for name, rows in spec.segments.items():
            if start < rows and stop > 0:
                part = self._tensors[name].read(max(start, 0), min(stop, rows))
                parts.append(part.astype(dtype, copy=False))
            start, stop = start - rows, stop - rows
        return np.concatenate(parts)

    def _check_copies(self, name: str, start: int, values: NDArray[Any]) -> None:
        for copy in self._specs[name].copies:
            if copy not in self._tensors:
                continue
            copied = self._tensors[copy].read(start, start + len(values))
            if copied.astype(values.dtype).tobytes() != values.tobytes():
                raise ModelLoadError(
                    f"{self._folder}: config.json ties {copy} to {name}, but their values differ. "
                    'Set "tie_word_embeddings" to false to use both.'
                )


def _check_tensors(folder: Path, plan: ModelPlan, stored: Mapping[str, StoredTensor]) -> None:
    shapes: dict[str, tuple[int, ...]] = {}
    for spec in plan.weights.values():
        columns = () if spec.columns is None else (spec.columns,)
        shapes.update({name: (rows, *columns) for name, rows in spec.segments.items()})
        shapes.update({name: (spec.rows, *columns) for name in spec.copies if name in stored})

    mismatch = "The weights and config.json do not belong together."
    if missing := [name for name in shapes if name not in stored]:
        raise ModelLoadError(f"{folder} lacks the tensor {_some(missing)}. {mismatch}")
    unexpected = [
        name for name in stored if name not in shapes and not name.endswith(plan.derived_tensors)
    ]
    if unexpected:
        raise ModelLoadError(f"{folder} has the unexpected tensor {_some(unexpected)}. {mismatch}")
    for name, shape in shapes.items():
        tensor = stored[name]
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{tensor.path}: {name} has the shape {tensor.shape}, not {shape}. {mismatch}"
            )
        if tensor.dtype not in FLOAT_BYTES:
            raise ModelLoadError(
                f"{tensor.path}: {name} has the type {tensor.dtype}; "
                f"the supported ones are {', '.join(FLOAT_BYTES)}."
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
