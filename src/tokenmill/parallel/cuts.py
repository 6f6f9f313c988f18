"""One rank's parts of weights, taken without changing any value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from tokenmill.contracts.backend import SLAB_ROW_MULTIPLE, WeightPart, WeightSource
from tokenmill.ir.arrays import F32
from tokenmill.ir.splitting import Columns
from tokenmill.ir.weights import WeightSpec, WeightSpecs, unstacked
from tokenmill.quant.formats import SUPER_GROUP, Field, Format, Matrix, stack

UNIT = 32
"""The columns of a quantization group must be a multiple of this for the kernels."""


@dataclass(frozen=True)
class _Cut:
    weight: str
    width: int | None
    """The whole weight's columns."""
    rows: Columns | None = None
    columns: range | None = None
    """The columns in their stored order, which may not be that of the inputs."""


def shares(total: int, unit: int, ranks: int) -> list[range] | None:
    """Each rank's nearly equal range of whole units. None if there are fewer units than ranks."""
    units = -(-total // unit)
    edges = [min(total, unit * -(-units * rank // ranks)) for rank in range(ranks + 1)]
    return [range(a, b) for a, b in pairwise(edges)] if units >= ranks else None


def column_shares(parts: Sequence[WeightPart], columns: int, ranks: int) -> list[range] | None:
    """Each rank's columns of a matrix.

    The cuts lie between quantization groups if that is nearly even, since a cut within a group
    makes all groups smaller.
    """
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


def inputs_in(part: WeightPart, span: range) -> Columns:
    """The inputs that these stored columns multiply."""
    return (np.array(span) if part.order is None else np.sort(part.order[span])).astype(np.intp)


class RankWeights:
    """A `WeightSlicer`, and the `WeightSource` that has its slices beside the whole weights."""

    def __init__(self, whole: WeightSource, specs: WeightSpecs, rank: int, ranks: int) -> None:
        self.description = whole.description
        self.specs = dict(specs)
        self.rank, self.ranks = rank, ranks
        self._whole = whole
        self._cuts: dict[str, _Cut] = {}

    def spec(self, name: str) -> WeightSpec:
        return self.specs[name]

    def rows(self, name: str, rows: Columns) -> str:
        whole = self.specs[name]
        own = self._declare(name, "rows", rows.shape[-1], whole.columns)
        for (source, cut), picked in zip(self._pairs(name, own), np.atleast_2d(rows), strict=True):
            self._cuts[cut] = _Cut(source, whole.columns, rows=picked)
        return own

    def columns(self, name: str, span: range) -> str:
        whole = self.specs[name]
        own = self._declare(name, "columns", whole.rows, len(span))
        for source, cut in self._pairs(name, own):
            self._cuts[cut] = _Cut(source, whole.columns, columns=span)
        return own

    def input_share(self, stack: str) -> tuple[str, Columns] | None:
        members = [self._whole.parts(name) for name in self._stored_names(stack)]
        if any(len(parts) > 1 for parts in members):
            return None
        parts = [parts[0] for parts in members]
        if (spans := column_shares(parts, self.specs[stack].columns or 0, self.ranks)) is None:
            return None
        own = spans[self.rank]
        return self.columns(stack, own), np.stack([inputs_in(part, own) for part in parts])

    def _declare(self, name: str, axis: str, rows: int, columns: int | None) -> str:
        whole, own = self.specs[name], f"{name}, {axis} of rank {self.rank} of {self.ranks}"
        self.specs[own] = WeightSpec({own: rows}, columns, whole.role, members=whole.members)
        return own

    def _stored_names(self, name: str) -> list[str]:
        """Those of a stack's members, or else the weight's own."""
        return list(unstacked({name: self.specs[name]}))

    def _pairs(self, whole: str, own: str) -> Iterator[tuple[str, str]]:
        return zip(self._stored_names(whole), self._stored_names(own), strict=True)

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
            return [_with_columns(part, cut.columns, cut.width or 0) for part in parts]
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
    """Multiplies out two-level scales, which kernels take for aligned runs of 256 columns only."""
    fields = {
        role: Field("f32", field.group)
        for role, field in part.format.fields.items()
        if role in ("scale", "offset")
    }
    format = replace(part.format, superscale=None, superoffset=None, **fields)  # type: ignore[arg-type]

    def slabs() -> Iterator[Matrix]:
        for slab in part.slabs():
            numbers = {role: slab.numbers(role) for role in fields}
            for role, field in fields.items():
                upper = np.arange(numbers[role].shape[1]) * field.group // SUPER_GROUP
                numbers[role] *= slab.numbers(f"super{role}")[:, upper]
            kept = {role: slab.fields[role] for role in format.fields}
            yield Matrix(format, slab.codes, kept | numbers)

    return WeightPart(part.rows, format, slabs, part.order)


def _slabs_of_rows(part: WeightPart, rows: Columns) -> Iterator[Matrix]:
    held: list[Matrix] = []
    for piece in _pieces(part, rows):
        joined = stack([*held, piece])
        ready = len(joined) - len(joined) % SLAB_ROW_MULTIPLE
        held = [joined.take(slice(ready, None))] if ready < len(joined) else []
        if ready:
            yield joined.take(slice(ready))
    yield from held


def _pieces(part: WeightPart, rows: Columns) -> Iterator[Matrix]:
    """Runs of rows are read alone. Scattered ones are picked from the stretch that holds them."""
    for near in np.split(rows, np.flatnonzero(np.diff(rows) > SLAB_ROW_MULTIPLE) + 1):
        first = 0 if part.section is None else int(near[0])
        for slab in (
            part.slabs() if part.section is None else part.section(first, int(near[-1]) + 1)
        ):
            yield slab.take(near[(near >= first) & (near < first + len(slab))] - first)
            first += len(slab)
