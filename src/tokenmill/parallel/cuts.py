"""One rank's parts of weights, taken without changing any value."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import SLAB_ROW_MULTIPLE, WeightPart, WeightSource
from tokenmill.contracts.batch import F32
from tokenmill.quant.formats import SUPER_GROUP, Field, Format, Matrix, stack

Indices = NDArray[np.intp]
"""In rising order."""

UNIT = 32
"""Kernels take groups that are multiples of this."""


@dataclass(frozen=True)
class Cut:
    weight: str
    rows: Indices | None = None
    columns: range | None = None
    """As they are stored, which may not be the order of the inputs."""


def shares(total: int, unit: int, ranks: int) -> list[range] | None:
    """Whole units, as equal as may be. None if there are too few."""
    units = -(-total // unit)
    edges = [min(total, unit * -(-units * rank // ranks)) for rank in range(ranks + 1)]
    return [range(a, b) for a, b in pairwise(edges)] if units >= ranks else None


def column_shares(parts: Sequence[WeightPart], columns: int, ranks: int) -> list[range] | None:
    """Between whole groups if that is nearly even, since a cut within one makes groups smaller."""
    groups = [field.group for part in parts for field in part.format.fields.values()]
    unit = math.lcm(UNIT, *(group for group in groups if group < columns))
    is_even = columns % (unit * ranks) == 0 or columns >= 8 * unit * ranks
    for size in (unit, UNIT) if is_even else (UNIT, unit):
        own = shares(columns, size, ranks)
        if own is not None and can_cut(parts, columns, own):
            return own
    return None


def can_cut(parts: Sequence[WeightPart], columns: int, spans: Sequence[range]) -> bool:
    """Each cut must lie between two groups, or leave groups that the kernels take."""
    return all(
        field.group >= columns
        or span.start % field.group == 0
        or math.gcd(field.group, span.start) % UNIT == 0
        for part in parts
        for field in part.format.fields.values()
        for span in spans
    )


def _regrouped(field: Field, columns: int, start: int) -> Field:
    return field if field.group >= columns else replace(field, group=math.gcd(field.group, start))


class CutWeights:
    """A `WeightSource` that has the cuts under their names, beside the whole weights."""

    def __init__(
        self, whole: WeightSource, cuts: Mapping[str, Cut], widths: Mapping[str, int | None]
    ) -> None:
        self.description = whole.description
        self._whole = whole
        self._cuts = cuts
        self._widths = widths

    def digest(self) -> str | None:
        """The names of the cuts tell the ranks apart."""
        return self._whole.digest()

    def vector(self, name: str) -> F32:
        if (cut := self._cuts.get(name)) is None:
            return self._whole.vector(name)
        return self._whole.vector(cut.weight)[cut.rows]

    def parts(self, name: str) -> Sequence[WeightPart]:
        if (cut := self._cuts.get(name)) is None:
            return self._whole.parts(name)
        parts = self._whole.parts(cut.weight)
        if cut.columns is not None:
            return [
                _with_columns(part, cut.columns, self._widths[cut.weight] or 0) for part in parts
            ]
        assert cut.rows is not None
        own, first = [], 0
        for part in parts:
            rows = cut.rows[(cut.rows >= first) & (cut.rows < first + part.rows)] - first
            if len(rows):
                slabs = partial(_slabs_of_rows, part, rows)
                own.append(WeightPart(len(rows), part.format, slabs, part.order))
            first += part.rows
        return own


def _with_columns(part: WeightPart, span: range, width: int) -> WeightPart:
    if part.format.superscale is not None and span.start % SUPER_GROUP:
        part = _in_one_level(part)
    whole = part.format.fields
    fields = {role: _regrouped(field, width, span.start) for role, field in whole.items()}
    format: Format = replace(part.format, **fields)  # type: ignore[arg-type]
    groups = {role: np.array(span[:: fields[role].group]) // whole[role].group for role in whole}

    def slabs() -> Iterator[Matrix]:
        for slab in part.slabs():
            numbers = {role: slab.fields[role][:, own] for role, own in groups.items()}
            yield Matrix(format, slab.codes[:, span.start : span.stop], numbers)

    order = None
    if part.order is not None:
        order = part.order[span.start : span.stop].argsort().argsort().astype(np.int32)
    return WeightPart(part.rows, format, slabs, order)


def _in_one_level(part: WeightPart) -> WeightPart:
    """Kernels take a superscale for 256 columns only. Floats hold its products exactly."""
    fields = {
        role: Field("f32", field.group)
        for role, field in part.format.fields.items()
        if not role.startswith("super")
    }
    format = replace(part.format, superscale=None, superoffset=None, **fields)  # type: ignore[arg-type]

    def slabs() -> Iterator[Matrix]:
        for slab in part.slabs():
            numbers = {role: slab.numbers(role) for role in fields}
            for role, field in fields.items():
                upper = np.arange(numbers[role].shape[1]) * field.group // SUPER_GROUP
                numbers[role] *= slab.numbers(f"super{role}")[:, upper]
            yield Matrix(format, slab.codes, numbers)

    return WeightPart(part.rows, format, slabs, part.order)


def _slabs_of_rows(part: WeightPart, rows: Indices) -> Iterator[Matrix]:
    held: list[Matrix] = []
    for piece in _pieces(part, rows):
        joined = stack([*held, piece])
        ready = len(joined) - len(joined) % SLAB_ROW_MULTIPLE
        held = [joined.take(slice(ready, None))] if ready < len(joined) else []
        if ready:
            yield joined.take(slice(ready))
    yield from held


def _pieces(part: WeightPart, rows: Indices) -> Iterator[Matrix]:
    """Runs of rows are read alone. Scattered ones are picked from the stretch that holds them."""
    for near in np.split(rows, np.flatnonzero(np.diff(rows) > SLAB_ROW_MULTIPLE) + 1):
        first = 0 if part.section is None else int(near[0])
        for slab in (
            part.slabs() if part.section is None else part.section(first, int(near[-1]) + 1)
        ):
            yield slab.take(near[(near >= first) & (near < first + len(slab))] - first)
            first += len(slab)
