"""All of a model's weights, packed into one block of memory."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import _native, packed_cache
from tokenmill.backends.cpu.memory import allocate, round_up
from tokenmill.backends.cpu.packing import pack, packed_size
from tokenmill.contracts.backend import WeightSource
from tokenmill.contracts.batch import F32
from tokenmill.contracts.progress import progress_bar
from tokenmill.ir.plan import ModelPlan, WeightSpec
from tokenmill.quant.formats import WeightFormat

_CACHE_LINE = 64


@dataclass(frozen=True)
class _Place:
    spec: WeightSpec
    format: WeightFormat
    offset: int
    size: int


class WeightLayout:
    def __init__(self, plan: ModelPlan, source: WeightSource) -> None:
        self.places: dict[str, _Place] = {}
        self.size = 0
        for name, spec in plan.weights.items():
            if spec.columns is None:
                place = _Place(spec, "f32", self.size, 4 * spec.rows)
            else:
                format = source.format(name)
                place = _Place(
                    spec, format, self.size, packed_size(format, spec.rows, spec.columns)
                )
            self.places[name] = place
            self.size += round_up(place.size, _CACHE_LINE)


class PackedWeights:
    """Read from the packed cache, or else packed from the source and saved there."""

    def __init__(self, plan: ModelPlan, source: WeightSource) -> None:
        layout = WeightLayout(plan, source)
        self._places = layout.places
        self._data = allocate(layout.size)
        key = hashlib.sha256(repr((source.digest(), self._places)).encode()).hexdigest()
        if not packed_cache.read(key, self._data):
            self._pack(source)
            packed_cache.write(key, self._data)

    def vector(self, name: str) -> F32:
        return self._bytes(name).view(np.float32)

    def matrix(self, name: str) -> _native.Matrix:
        place = self._places[name]
        format = _native.WeightFormat[place.format]
        return _native.Matrix(self._bytes(name), format, place.spec.rows, place.spec.columns or 0)

    def _bytes(self, name: str) -> NDArray[np.uint8]:
        place = self._places[name]
        return self._data[place.offset : place.offset + place.size]

    def _pack(self, source: WeightSource) -> None:
        with progress_bar("Packing weights", len(self._data), "B") as progress:
            for name, place in self._places.items():
                if place.spec.columns is None:
                    self.vector(name)[:] = source.vector(name)
                    continue
                unfilled = self._bytes(name)
                for slab in source.slabs(name):
                    packed = pack(slab)
                    unfilled[: len(packed)] = packed
                    unfilled = unfilled[len(packed) :]
                    progress.update(len(packed))
                assert len(unfilled) == 0, f"the loader gave too few rows of {name}"
