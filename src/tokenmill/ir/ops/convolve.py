"""Short causal convolution over tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, WeightSlicer, columns_of
from tokenmill.ir.state import StateGroup, recurrent
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Convolve(Op):
    """Causal depthwise 1-D convolution. x: [tokens, channels]; weight: vector of [channel, tap].

    The last tap multiplies the token's own row. Without a weight it returns the previous token's
    row (RWKV's token shift). Neighbouring taps are `dilation` rows apart. Its state is the rows
    that the next token needs.
    """

    title = "recurrent layers"
    topic = "recurrent"

    x: Value
    weight: str | None = None
    taps: int = 2
    bias: str | None = None
    dilation: int = 1

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.x.rows == "tokens", "it needs every token")
        self.require(self.taps >= 2, "it needs at least 2 taps")
        self.require(self.weight or self.taps == 2, "a token shift has 2 taps")
        self.require(
            self.dilation == 1 or (self.weight and self.dilation > 1),
            "only a convolution with a weight can be dilated",
        )
        self.require_vector(weights, self.bias, self.x.width)
        self.require_vector(weights, self.weight, self.x.width * self.taps)
        return [self.x.shape]

    def weight_names(self) -> Iterator[str | None]:
        yield from (self.weight, self.bias)

    def state(self) -> StateGroup:
        return recurrent((self.taps - 1) * self.dilation, self.x.width)

    def columns_read(self, columns: Columns) -> ColumnReads:
        return [(self.x, columns)]

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        weight = self.weight and slicer.rows(self.weight, columns_of(columns, self.taps))
        return replace(self, weight=weight, bias=self.bias and slicer.rows(self.bias, columns))
