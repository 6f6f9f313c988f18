"""Matches a checkpoint's tensors to a plan's weights, and quantizes them on request."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from tokenmill.contracts.backend import SLAB_ROW_MULTIPLE, WeightPart
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import WeightSpec, WeightSpecs, unstacked
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.digest import digest_files
from tokenmill.loaders.files import damaged
from tokenmill.loaders.tensors import Tensor, TensorStore, shape_of
from tokenmill.quant.bits import Bytes
from tokenmill.quant.encoding import EncodedRows
from tokenmill.quant.formats import FLOATS, Format, Matrix, in_input_order, stack
from tokenmill.quant.quantize import QUANTIZER_VERSION, quantize
from tokenmill.quant.recipes import Q4, Q8, Recipe

logger = logging.getLogger(__name__)

# Bounds the memory that loading needs beside the packed result.
_SLAB_VALUES = 1 << 19


class CheckpointWeights:
    """A `WeightSource` over a checkpoint. A stack is read member by member, by their names."""

    def __init__(self, store: TensorStore, plan: ModelPlan, recipe: Recipe | None = None) -> None:
        self.description = str(store.arrays.location)
        self.importance: Mapping[str, F32] | None = None
        """The importance matrix: [inputs] for each weight. Once it is set, nothing is cached."""
        self._store = store
        self._naming = plan.naming
        self._specs = unstacked(plan.weights)
        self._recipe = recipe
        store.adopt(plan.naming)
        self._stored = {name: self._find(spec) for name, spec in self._specs.items()}
        store.check_constants()
        store.finish()
        store.arrays.skip_all(plan.naming.is_ignored)
        if unexpected := [array for array in store.arrays.untaken if not _is_zero_bias(array)]:
            others = f" and {len(unexpected) - 1} more" if len(unexpected) > 1 else ""
            raise ModelLoadError(
                f"{unexpected[0].path} has the unexpected tensor {unexpected[0].name}{others}. "
                + store.arrays.mismatch
            )
        self._warn_of_second_quantization()

    def further(self, specs: WeightSpecs) -> "CheckpointWeights":
        """Other weights of the same checkpoint, which its own plan passes over."""
        other = copy.copy(self)
        other._specs = unstacked(specs)
        other._stored = {name: self._find(spec) for name, spec in other._specs.items()}
        return other

    def digest(self) -> str | None:
        if self.importance is not None:
            return None
        how = None if self._recipe is None else (self._recipe, QUANTIZER_VERSION)
        content = digest_files(self._store.arrays.paths)
        self._store.arrays.require_unchanged()
        return repr((content, self._store.settings, self._naming, how))

    def vector(self, name: str) -> F32:
        parts = [tensor.read(0, tensor.rows).dequantize() for tensor in self._stored[name]]
        return np.concatenate(parts)[:, 0]

    def parts(self, name: str) -> list[WeightPart]:
        def kind(tensor: Tensor) -> tuple[Format, bytes | None]:
            return tensor.format, None if tensor.order is None else tensor.order.tobytes()

        parts = []
        for _, group in groupby(self.segments(name, self.target(name)), kind):
            tensors = list(group)
            rows, first = sum(tensor.rows for tensor in tensors), tensors[0]
            read = partial(slabs, tensors, self._specs[name].columns or 1)
            parts.append(WeightPart(rows, first.format, read, first.order, read, _encoded(tensors)))
        return parts

    def target(self, name: str) -> Format | None:
        """The format that the recipe gives this weight."""
        spec = self._specs[name]
        if self._recipe is None or spec.columns is None or spec.role == "exact":
            return None
        return self._recipe.vocabulary if spec.role == "vocabulary" else self._recipe.layers

    def segments(self, name: str, format: Format | None) -> list[Tensor]:
        """The tensors of a fused weight, in `format` or as they are stored."""
        return [
            tensor
            if format is None or format == tensor.format
            else self._converted(name, tensor, format)
            for tensor in self._stored[name]
        ]

    def smaller_quantizations(self) -> tuple[str, ...]:
        """The quantizations to suggest when memory is short. A quantized checkpoint gets none."""
        if any(tensor.format.fields for tensors in self._stored.values() for tensor in tensors):
            return ()
        recipe = self._recipe
        return tuple(own.name for own in (Q8, Q4) if not recipe or own.bits < recipe.layers.bits)

    def stored_tensors(self) -> dict[str, Tensor]:
        """Every tensor as it is stored, by the plan's name. A tied head has its own name too."""
        tensors: dict[str, Tensor] = {}
        for name, spec in self._specs.items():
            tensors.update(zip(spec.segments, self._stored[name], strict=True))
            tensors.update(dict.fromkeys(spec.copies, self._stored[name][0]))
        return tensors

    def _find(self, spec: WeightSpec) -> list[Tensor]:
        for name in filter(self._store.has, spec.copies):  # `differing_head` compares them.
            self._store.tensor(name, shape_of(spec.rows, spec.columns))
        return self._store.find(spec.segments, spec.columns)

    def _converted(self, name: str, tensor: Tensor, format: Format) -> Tensor:
        def read(start: int, stop: int) -> Matrix:
            values = in_input_order(_read_checked(tensor, start, stop).dequantize(), tensor.order)
            importance = (self.importance or {}).get(name)
            try:
                return quantize(values, format, importance)
            except ValueError as error:
                raise damaged(tensor.origin.path, f"{tensor.origin.name}: {error}") from None

        return Tensor(tensor.origin, tensor.rows, format, read)

    def _warn_of_second_quantization(self) -> None:
        formats = {
            tensor.format.name
            for name, tensors in self._stored.items()
            for tensor in tensors
            if tensor.format.fields and self.target(name) not in (None, tensor.format)
        }
        if formats:
            logger.warning(
                "%s is already quantized (%s). Converting it gains no accuracy, and may lose more.",
                self.description,
                ", ".join(sorted(formats)),
            )


def _is_zero_bias(array: StoredArray) -> bool:
    """Some checkpoints, such as Command R7B's, have these for layers that take no bias."""
    is_bias = array.name.endswith(".bias") and len(array.shape) == 1 and array.dtype in FLOATS
    return is_bias and not array.read().any()


def slab_ranges(first: int, end: int, columns: int) -> list[tuple[int, int]]:
    """The start and the stop of each slab, which has a multiple of 32 rows."""
    rows = max(1, _SLAB_VALUES // (SLAB_ROW_MULTIPLE * columns)) * SLAB_ROW_MULTIPLE
    return [(start, min(end, start + rows)) for start in range(first, end, rows)]


def slabs(
    tensors: Sequence[Tensor], columns: int, first: int = 0, end: int | None = None
) -> Iterator[Matrix]:
    """Tensors of one format, top to bottom, in slabs of a multiple of 32 rows."""
    end = sum(tensor.rows for tensor in tensors) if end is None else end
    for start, stop in slab_ranges(first, end, columns):
        yield stack([_read_checked(*own) for own in _overlaps(tensors, start, stop)])


def _overlaps(
    tensors: Sequence[Tensor], start: int, stop: int
) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor that has some of these rows of them all, with its own start and stop."""
    for tensor in tensors:
        if start < tensor.rows and stop > 0:
            yield tensor, max(start, 0), min(stop, tensor.rows)
        start, stop = start - tensor.rows, stop - tensor.rows


def _encoded(tensors: Sequence[Tensor]) -> EncodedRows | None:
    """The tensors' stored rows, top to bottom, if they all have one encoding."""
    first = tensors[0].encoded
    if first is None or any(
        tensor.encoded is None or tensor.encoded.encoding is not first.encoding
        for tensor in tensors
    ):
        return None

    def read_bytes(start: int, stop: int) -> Bytes:
        overlaps = _overlaps(tensors, start, stop)
        pieces = [own.encoded.read_bytes(*span) for own, *span in overlaps if own.encoded]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return EncodedRows(first.encoding, read_bytes)


def _read_checked(tensor: Tensor, start: int, stop: int) -> Matrix:
    matrix = tensor.read(start, stop)
    if matrix.fields and not matrix.is_finite():
        raise damaged(tensor.origin.path, f"{tensor.origin.name} holds values that are not finite")
    return matrix
