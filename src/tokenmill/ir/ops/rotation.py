"""The angles of rotary position embeddings, which many layers share."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Rotation(Op):
    """The cosines, then the sines, of position * frequency, all times `scale`.

    The result is [tokens, 2 * frequencies]. Frequencies are in radians per position.
    """

    is_recomputed = True
    integer_inputs = ("positions",)

    frequencies: tuple[float, ...]
    scale: float = 1.0
    positions: Value | None = None
    """[tokens, axes], such as time, height and width (M-RoPE; Wang et al., 2024, Qwen2-VL).

    Without it, the batch's own positions are the only axis.
    """
    axes: tuple[int, ...] = ()
    """For each frequency, the column of `positions` that it turns with."""
    offset: int = 0
    """It is added to each position."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        if self.positions is None:
            self.require(not self.axes, "axes need positions")
        else:
            self.require(len(self.axes) == len(self.frequencies), "each frequency needs an axis")
            count = self.positions.width
            self.require(set(self.axes) <= set(range(count)), f"the positions have {count} axes")
        return [Shape("tokens", 2 * len(self.frequencies))]

    def options(self) -> Mapping[str, bool]:
        return {"position_axes": self.positions is not None, "offset": self.offset != 0}
