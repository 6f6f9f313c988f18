"""The choice of each token's experts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Router(Op):
    """Chooses each row's `top_k` experts from `logits`, [rows, experts], and weighs them.

    The scores are the softmax, the sigmoid or the root of the softplus of the logits. Experts are
    ranked by score plus `bias`, and ties go to the lower index. The weights are the chosen experts'
    scores without the bias, divided by their sum if it `normalizes`, times `scale`. The bias and
    the groups are those of DeepSeek-V3 (DeepSeek-AI, 2024).

    A softmax over only the chosen logits is the whole softmax with `normalizes`.
    """

    title = "mixtures of experts"

    logits: Value
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalizes: bool = False
    scale: float = 1.0
    bias: str | None = None
    groups: int = 1
    """The experts form so many consecutive groups, of which only the best `top_groups` count."""
    top_groups: int = 1
    group_top_k: int = 2
    """A group is ranked by the sum of so many of its best experts. DeepSeek-V2 takes one."""
    epsilon: float = 1e-20
    """Is added to the sum by which it normalizes."""
    expert_scales: str | None = None
    """A vector with a further factor for each expert's weight (Gemma 4)."""
    chosen: Value | None = None
    """[rows, top_k] ids as floats, which replace the ranking (DeepSeek V4's hash routing)."""

    @property
    def expert_ids(self) -> Value:
        """[rows, top_k] integers, the best first."""
        return self.out

    @property
    def expert_weights(self) -> Value:
        """[rows, top_k], in the order of the ids."""
        return self.further_outs[0]

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        rows, experts = self.logits.rows, self.logits.width
        size, rest = divmod(experts, self.groups)
        self.require(not rest, f"{self.groups} groups do not divide {experts} experts")
        fault = f"cannot choose {self.top_groups} of {self.groups} groups"
        self.require(1 <= self.top_groups <= self.groups, fault)
        fault = f"cannot rank a group of {size} by its best {self.group_top_k}"
        self.require(self.groups == 1 or 1 <= self.group_top_k <= size, fault)
        eligible = size * self.top_groups
        fault = f"cannot choose {self.top_k} of {eligible} experts"
        self.require(1 <= self.top_k <= eligible, fault)
        self.require_vector(weights, self.bias, experts)
        self.require_vector(weights, self.expert_scales, experts)
        if self.chosen is not None:
            self.require(self.chosen.width == self.top_k, f"each row needs {self.top_k} given ids")
            self.require(not self.bias and self.groups == 1, "given ids take no bias or groups")
        return [Shape(rows, self.top_k, "i32"), Shape(rows, self.top_k)]

    def weight_names(self) -> Iterator[str | None]:
        yield from (self.bias, self.expert_scales)

    def options(self) -> Mapping[str, bool]:
        return {
            "sqrt_softplus": self.scoring == "sqrt_softplus",
            "expert_scales": self.expert_scales is not None,
            "chosen": self.chosen is not None,
        }
