"""Mixture of experts (Shazeer et al., 2017)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.ir.ops import Activation, Op, Shape, Value
from tokenmill.ir.splitting import WeightSlicer
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class MoE(Op):
    """The weighted sum of each row's chosen expert MLPs, as a `Router` gives them.

    An expert is down @ (function(gate @ x) * (up @ x)). `gate_up` is a stack of [2 * inner, inputs]
    with the gate's rows first, and `down` a stack of [outputs, inner]. The order in which a row
    sums its experts must not depend on the other rows of the batch.
    """

    title = "mixtures of experts"
    integer_inputs = ("expert_ids",)

    x: Value
    expert_ids: Value
    expert_weights: Value
    gate_up: str
    down: str
    function: Activation = "silu"
    gated: bool = True
    """If not, `gate_up` has only the rows of up, and an expert is down @ function(up @ x)."""
    limit: float | None = None
    """gate @ x is clamped to at most this, and up @ x to within this of 0."""
    up_offset: float = 0.0
    """Is added to up @ x after the clamp (gpt-oss)."""
    gate_up_bias: str | None = None
    """A stack of vectors, as is `down_bias`."""
    down_bias: str | None = None
    weighs_inputs: bool = False
    """Whether an expert's weight multiplies its input in place of its result (Llama 4)."""

    @property
    def top_k(self) -> int:
        return self.expert_ids.width

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        gate_up, down = weights[self.gate_up], weights[self.down]
        are_stacks = gate_up.members and gate_up.members == down.members
        self.require(are_stacks, "its weights must be stacks of equally many experts")
        fault = f"{self.gate_up} must have {self.x.width} columns"
        self.require(gate_up.columns == self.x.width, fault)
        rows = (2 if self.gated else 1) * (down.columns or 0)
        self.require(gate_up.rows == rows, f"{self.gate_up} must have {rows} rows for {self.down}")
        for bias, stack in ((self.gate_up_bias, gate_up), (self.down_bias, down)):
            self.require_vector(weights, bias, stack.rows)
            fits = bias is None or weights[bias].members == stack.members
            self.require(fits, f"{bias} must have a member for each expert")
        changes_gate = self.limit is not None or self.up_offset or self.weighs_inputs
        fault = "a limit, an offset or weighted inputs need a gate"
        self.require(self.gated or not changes_gate, fault)
        self.require(not (self.weighs_inputs and self.gate_up_bias), "weighted inputs take no bias")
        self.require(self.expert_weights.width == self.top_k, "each chosen expert needs a weight")
        return [Shape(self.x.rows, down.rows)]

    def weight_names(self) -> Iterator[str | None]:
        yield from (self.gate_up, self.down, self.gate_up_bias, self.down_bias)

    def options(self) -> Mapping[str, bool]:
        return {
            "no_gate": not self.gated,
            "limit": self.limit is not None,
            "up_offset": self.up_offset != 0,
            "biases": bool(self.gate_up_bias or self.down_bias),
            "weighs_inputs": self.weighs_inputs,
        }

    def products(self) -> Iterator[tuple[str, int]]:
        yield from ((self.gate_up, self.top_k), (self.down, self.top_k))

    def as_partial_sum(self, slicer: WeightSlicer) -> Op | None:
        """Every expert is split, so that the ranks have equal work however the rows are routed."""
        if (share := slicer.input_share(self.down)) is None:
            return None
        down, rows = share
        if self.gated:
            rows = np.hstack([rows, slicer.spec(self.gate_up).rows // 2 + rows])
        return replace(
            self,
            gate_up=slicer.rows(self.gate_up, rows),
            down=down,
            gate_up_bias=self.gate_up_bias and slicer.rows(self.gate_up_bias, rows),
            down_bias=self.down_bias if slicer.rank == 0 else None,
        )
