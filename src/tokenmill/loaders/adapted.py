"""The weights of adapters that run beside their base, each change as a product up @ down.

A module that an adapter saved whole becomes its difference from the base. If few rows differ, as
for added tokens, that has a low rank too. Otherwise `down` is the identity.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.ir.adapters import (
    AdaptedPlan,
    AdapterShape,
    Target,
    adaptable_targets,
    with_adapters,
)
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import WeightSpec
from tokenmill.loaders.huggingface.peft import Adapter, Change
from tokenmill.loaders.merged import floats, merged, resized
from tokenmill.loaders.tensors import Tensor
from tokenmill.loaders.weights import CheckpointWeights, slab_ranges
from tokenmill.quant.formats import FLOATS, Matrix, numpy_type

Rows = Callable[[int, int], F32]
"""Reads a matrix from a start up to a stop."""

# Only the tables of whole modules are larger, and those are kept as float16.
_MOST_FLOAT32_RANK = 512


@dataclass(frozen=True)
class _Term:
    """up @ down, added to `rows` rows of a weight from `first`."""

    down: F32
    up: Rows
    rows: int
    first: int = 0


def attach_adapters(
    plan: ModelPlan, weights: CheckpointWeights, adapters: Sequence[Adapter], base_size: int
) -> tuple[ModelPlan, "AdaptedWeights"]:
    """`base_size` is the base's vocabulary. The plan already has rows for every adapter's."""
    stored, shapes = weights.stored_tensors(), []
    matrices: dict[str, Rows] = {}
    for index, adapter in enumerate(adapters):
        ranks = {}
        for target in adaptable_targets(plan):
            spec = plan.weights[target.weight]
            if terms := list(_terms(adapter, target, spec, stored)):
                down, up = _joined(terms)
                if spec.columns is None:
                    down, up = down[:1], _repeated(up(0, spec.rows) @ down)
                ranks[target] = len(down)
                rows_of_down = _rows_of(down.T if target.is_lookup else down)
                matrices.update(zip(target.names(index), (rows_of_down, up), strict=True))
        adapter.finish("give it as the model, which merges it")
        shapes.append(AdapterShape(ranks, adapter.vocabulary_size))
    adapted = with_adapters(plan, shapes, base_size)
    digests = tuple(adapter.digest() for adapter in adapters)
    return adapted.plan, AdaptedWeights(weights, adapted, matrices, digests)


def _terms(
    adapter: Adapter, target: Target, spec: WeightSpec, stored: Mapping[str, Tensor]
) -> Iterator[_Term]:
    first = 0
    for segment, rows in spec.segments.items():
        name = spec.copies[0] if spec.copies and not target.is_lookup else segment
        change = adapter.change(name, rows, spec.columns)
        if difference := _difference(stored[segment], change, spec.columns or 1):
            yield replace(difference, first=first)
        if change.factors is not None:
            down, up = change.factors
            yield _Term(down, _rows_of(up), len(up), first)
        first += rows


def _difference(base: Tensor, change: Change, columns: int) -> _Term | None:
    """What a saved module and trained tokens add to the base's tensor."""
    if change.saved is None and change.tokens is None:
        return None
    own = merged(change.saved or base, replace(change, factors=None))
    base = resized(base, own.rows)

    def read(start: int, stop: int) -> F32:
        return floats(own, start, stop) - floats(base, start, stop)

    if change.saved is None and change.tokens is not None:
        ranges = [(token, token + 1) for token in sorted(set(change.tokens[0]))]
    else:
        ranges = slab_ranges(0, own.rows, columns)
    places, values = [], []
    for start, stop in ranges:
        slab = read(start, stop)
        differing = np.flatnonzero(slab.any(axis=1))
        places += (start + differing).tolist()
        values += list(slab[differing])
        if len(places) >= columns:
            return _Term(np.eye(columns, dtype=np.float32), read, own.rows)
    if not places:
        return None

    def one_hot(start: int, stop: int) -> F32:
        return np.equal.outer(np.arange(start, stop), places).astype(np.float32)

    return _Term(np.stack(values), one_hot, own.rows)


def _joined(terms: Sequence[_Term]) -> tuple[F32, Rows]:
    """The terms as one product: their `down` stacked, and their `up` side by side."""

    def up(start: int, stop: int) -> F32:
        blocks = [np.zeros((stop - start, len(term.down)), np.float32) for term in terms]
        for term, block in zip(terms, blocks, strict=True):
            first, end = max(start, term.first), min(stop, term.first + term.rows)
            if first < end:
                block[first - start : end - start] = term.up(first - term.first, end - term.first)
        return np.hstack(blocks)

    return np.vstack([term.down for term in terms]), up


def _rows_of(matrix: F32) -> Rows:
    return lambda start, stop: matrix[start:stop]


def _repeated(column: F32) -> Rows:
    """A norm's vector repeats for each head."""
    return lambda start, stop: column[np.arange(start, stop) % len(column)]


class AdaptedWeights:
    def __init__(
        self,
        base: WeightSource,
        adapted: AdaptedPlan,
        matrices: Mapping[str, Rows],
        adapter_digests: tuple[str, ...],
    ) -> None:
        self.adapter_digests = adapter_digests
        self.description = base.description
        self._base = base
        self._adapted = adapted
        self._matrices = matrices

    def digest(self) -> str | None:
        """The base model's digest: back ends do not cache the weights of adapters."""
        return self._base.digest()

    def vector(self, name: str) -> F32:
        if name not in self._adapted.fills:
            return self._base.vector(name)
        return self._read(name, 0, self._adapted.plan.weights[name].rows)[:, 0]

    def parts(self, name: str) -> Sequence[WeightPart]:
        spec = self._adapted.plan.weights.get(name)
        if spec is None or spec.role != "adapter":
            return self._base.parts(name)
        columns = spec.columns or 1
        format = FLOATS["f16" if min(spec.rows, columns) > _MOST_FLOAT32_RANK else "f32"]

        def slabs() -> Iterator[Matrix]:
            for start, stop in slab_ranges(0, spec.rows, columns):
                values = self._read(name, start, stop)
                yield Matrix(format, np.ascontiguousarray(values, numpy_type(format.codes)))

        return [WeightPart(spec.rows, format, slabs)]

    def _read(self, name: str, start: int, stop: int) -> F32:
        if name in self._adapted.identities:
            size = self._adapted.plan.weights[name].rows
            return np.eye(stop - start, size, start, np.float32)
        if (fill := self._adapted.fills.get(name)) is None:
            return self._matrices[name](start, stop)
        places = np.arange(start, stop)[:, None] - fill.first
        return np.where((places >= 0) & (places < fill.count), fill.value, 0).astype(np.float32)
