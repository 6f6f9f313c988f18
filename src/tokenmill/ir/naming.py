"""Where a family's safetensors keep each weight.

Plans name weights as Llama does, and each family says how its own checkpoints differ.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

NOTHING = "(?!)"
# The parts that a family adds around a text model have their own names.
_FOREIGN = ("vision.", "projector.", "dense.")


@dataclass(frozen=True)
class Pick:
    """Of `total` rows, a `run` at `first`, and another every `stride`."""

    first: int
    run: int
    stride: int
    total: int

    def rows(self) -> list[int]:
        starts = range(self.first, self.total, self.stride)
        return [row for start in starts for row in range(start, start + self.run)]


@dataclass(frozen=True)
class Source:
    name: str
    pick: Pick | None = None
    member: int | None = None
    """The index along an extra first axis."""
    is_transposed: bool = False
    adds_one: bool = False
    has_unit_rows: bool = False
    has_channels_last: bool = field(default=False, kw_only=True)
    has_integers: bool = False
    transposed_blocks: int = 0
    """The plan's matrix is so many blocks of the picked rows, each transposed."""


Fusions = dict[str, tuple[str, Pick]]


def fused(stored: str, widths: Mapping[str, int], groups: int = 1) -> Fusions:
    """Layers that are stored as one. With `groups`, each is cut into so many, which alternate."""
    total, first, fusions = sum(widths.values()), 0, {}
    for layer, width in widths.items():
        fusions[layer] = (stored, Pick(first, width // groups, total // groups, total))
        first += width // groups
    return fusions


@dataclass(frozen=True)
class Naming:
    """The patterns are regular expressions. A lone one is searched for in the plan's names."""

    renames: Mapping[str, str] = field(default_factory=dict)
    """From parts of the plan's names to the stored ones."""
    fusions: Mapping[str, tuple[str, Pick]] = field(default_factory=dict)
    transposed_blocks: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """For a key of `fusions` whose rows are transposed head by head, the number of heads."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Patterns and replacements that bring other spellings of stored names to the usual ones."""
    ignored: tuple[str, ...] = ()
    """Stored tensors that the programs have no use for."""
    transposed: str = NOTHING
    adds_one: str = NOTHING
    unit_rows: str = NOTHING
    channels_last: str = field(default=NOTHING, kw_only=True)
    """Convolutions of [output, channel, tap] that the plan has as [output, tap * channel]."""
    integers: str = NOTHING
    """Tables of whole numbers, such as experts by token. They are read as float32."""
    constants: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Integer tensors whose values the plan derived from the config. Stored ones must agree."""
    expert_stacks: Literal[
        "plain", "transposed", "transposed and interleaved", "by their shapes"
    ] = "plain"
    """How a layer's experts lie where they are stacked. Interleaved, gate and up take turns."""
    tower: "Naming | None" = None
    """The fusions and other changes that apply to a vision tower and its projector."""

    def source(self, name: str) -> Source:
        """A name that ends in [n] is a member of a stack."""
        if not name.startswith(_FOREIGN):
            return self._source(name)
        return Source(name) if self.tower is None else self.tower._source(name)

    def _source(self, name: str) -> Source:
        stored, _, member = name.removesuffix("]").partition("[")
        part = next((part for part in self.fusions if part in stored), None)
        replacements = {**self.renames, **({} if part is None else {part: self.fusions[part][0]})}
        if replacements:
            longest_first = sorted(replacements, key=len, reverse=True)
            pattern = "|".join(map(re.escape, longest_first))
            stored = re.sub(pattern, lambda match: replacements[match[0]], stored)
        return Source(
            name=stored,
            pick=None if part is None else self.fusions[part][1],
            member=int(member) if member else None,
            is_transposed=re.search(self.transposed, name) is not None,
            adds_one=re.search(self.adds_one, name) is not None,
            has_unit_rows=re.search(self.unit_rows, name) is not None,
            has_channels_last=re.search(self.channels_last, name) is not None,
            has_integers=re.search(self.integers, name) is not None,
            transposed_blocks=self.transposed_blocks.get(part or "", 0),
        )

    def usual_name(self, stored: str) -> str:
        for pattern, replacement in self.aliases.items():
            stored = re.sub(pattern, replacement, stored)
        return stored

    def is_ignored(self, stored: str) -> bool:
        return any(re.search(pattern, stored) for pattern in self.ignored)

    def extended(self, aliases: Mapping[str, str], ignored: tuple[str, ...] = ()) -> "Naming":
        """The new aliases apply first."""
        return replace(self, aliases={**aliases, **self.aliases}, ignored=self.ignored + ignored)
