"""The weights that a plan asks a checkpoint for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Role = Literal["layer", "vocabulary", "exact", "adapter"]
"""The embedding and the output head are "vocabulary". The last two are never quantized."""


@dataclass(frozen=True)
class WeightSpec:
    """A matrix or vector, made by joining a checkpoint's tensors along their first axis."""

    segments: Mapping[str, int]
    """Each tensor's name, and its length along that axis."""
    columns: int | None = None
    """None for a vector."""
    role: Role = "layer"
    copies: tuple[str, ...] = ()
    """Names under which a checkpoint may store the same values again."""
    members: int | None = None
    """Makes this a stack of so many matrices or vectors of one shape, such as a layer's experts.

    Each segment's name then has "{}" for the member's number. `rows` and `columns` are those of one
    member, and a `WeightSource` is asked for each member by its own name.
    """

    @property
    def name(self) -> str:
        return "+".join(self.segments)

    @property
    def rows(self) -> int:
        return sum(self.segments.values())

    def member(self, index: int) -> tuple[str, "WeightSpec"]:
        """The name and the description of one matrix of a stack."""
        segments = {name.replace("{}", str(index)): rows for name, rows in self.segments.items()}
        spec = WeightSpec(segments, self.columns, self.role)
        return spec.name, spec


WeightSpecs = Mapping[str, WeightSpec]


def unstacked(weights: WeightSpecs) -> dict[str, WeightSpec]:
    """The same weights, with each stack replaced by its members."""
    plain: dict[str, WeightSpec] = {}
    for name, spec in weights.items():
        if spec.members is None:
            plain[name] = spec
        else:
            plain.update(map(spec.member, range(spec.members)))
    return plain


def count_parameters(weights: WeightSpecs) -> int:
    """Without those of adapters."""
    counted = (spec for spec in unstacked(weights).values() if spec.role != "adapter")
    return sum(spec.rows * (spec.columns or 1) for spec in counted)
