"""The ways to divide a decoder between the CPU and a GPU that is too small for it.

A token reads only a few of a layer's experts, so experts are the cheapest bytes to leave to the
CPU. Whole layers follow. They are the first ones, so a step crosses to the GPU once and is
sampled there.
"""

import re
from dataclasses import dataclass, replace
from itertools import accumulate

from tokenmill.backends.cpu.experts import EXPERTS_PROGRAM, experts_program
from tokenmill.contracts.errors import ConfigError
from tokenmill.ir.ops import Op
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.passes import cut_points
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.stages import stage_of

_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


@dataclass(frozen=True)
class Split:
    cpu_layers: int = 0
    """So many of the first layers run wholly on the CPU."""
    cpu_moe_layers: int = 0
    """So many of the first layers have their experts there."""


def can_be_split(plan: ModelPlan) -> bool:
    return plan.task == "generate" and plan.source is None


class Splitter:
    """Finds the layers of a plan's main program, by the numbers in the names of their weights."""

    def __init__(self, plan: ModelPlan) -> None:
        self._plan, main = plan, plan.programs["main"]
        numbers = [self._layers_of(op) for op in main.ops]
        # How many layers have begun, up to each operation.
        begun = list(accumulate((max(own, default=-1) + 1 for own in numbers), max))
        self.layers = begun[-1]
        self._mixtures = [
            (count - 1, op) for count, op in zip(begun, main.ops, strict=True) if type(op) is MoE
        ]
        self._cuts: dict[int, int] = {}
        """The operation at which the GPU takes over, by the number of layers before it."""
        for point in cut_points(main):
            before = begun[point - 1]
            if 0 < before < self.layers and before == next(filter(None, numbers[point:]))[0]:
                self._cuts[before] = point

    @property
    def has_experts(self) -> bool:
        return bool(self._mixtures)

    def candidates(self, moves_experts: bool) -> list[Split]:
        """Each leaves less on the GPU than the one before."""
        counts = sorted({layer + 1 for layer, _ in self._mixtures}) if moves_experts else []
        every = max(counts, default=0)
        return [*(Split(0, count) for count in counts), *(Split(n, every) for n in self._cuts)]

    def as_asked(self, gpu_layers: int | None, cpu_moe_layers: int) -> Split:
        """Layers that share a KV cache stay together, so the GPU may get fewer than was asked."""
        fewest = 0 if gpu_layers is None else max(0, self.layers - gpu_layers)
        cpu_layers = min((count for count in (0, *self._cuts) if count >= fewest), default=None)
        if cpu_layers is None:
            least = self.layers - max(self._cuts, default=0)
            raise ConfigError(
                f"gpu_layers is {gpu_layers}, but this model's last {least} layers cannot be "
                f"divided between the GPU and the CPU. Give 0, or {least} or more."
            )
        split = Split(cpu_layers, cpu_moe_layers)
        return split if self.cpu_mixtures(split) else Split(cpu_layers)

    def cut(self, split: Split) -> int:
        """The first operation of the main program that the GPU runs."""
        return self._cuts.get(split.cpu_layers, 0)

    def cpu_mixtures(self, split: Split) -> list[MoE]:
        """The `MoE` operations that the CPU runs for layers that are otherwise on the GPU."""
        layers = range(split.cpu_layers, split.cpu_moe_layers)
        return [op for layer, op in self._mixtures if layer in layers]

    def cpu_plan(self, split: Split) -> ModelPlan:
        """The first layers with any vision tower, and a program for the other layers' experts."""
        plan, cut = self._plan, self.cut(split)
        own = stage_of(plan, (0, cut)) if cut else replace(plan, programs={}, state=())
        programs = dict(own.programs)
        if mixtures := self.cpu_mixtures(split):
            programs[EXPERTS_PROGRAM] = experts_program(mixtures)
        return replace(own, programs=programs, weights=plan.weights).without_unused_weights()

    def gpu_plan(self, split: Split) -> ModelPlan:
        """It has the operations of the CPU's experts, but not their weights."""
        plan, cut = self._plan, self.cut(split)
        own = stage_of(plan, (cut, len(plan.programs["main"].ops))) if cut else plan
        moved = {name for op in self.cpu_mixtures(split) for name in op.weight_names()}
        return replace(own, weights={n: spec for n, spec in own.weights.items() if n not in moved})

    def describe(self, split: Split) -> str:
        """What the CPU has."""
        parts = [f"{split.cpu_layers} of {self.layers} layers"] if split.cpu_layers else []
        if split.cpu_layers and self._plan.images is not None:
            parts.append("the vision tower")
        if mixtures := len(self.cpu_mixtures(split)):
            whose = "more" if split.cpu_layers else f"of {self.layers} layers"
            parts.append(f"the experts of {mixtures} {whose}")
        return " and ".join(parts)

    def _layers_of(self, op: Op) -> list[int]:
        """Only matrices count, since a layer's last norm or scale may follow its last cut."""
        specs = {name: self._plan.weights[name] for name in op.weight_names() if name}
        names = (name for name, spec in specs.items() if spec.columns and spec.role != "adapter")
        return sorted(int(found[1]) for name in names if (found := _LAYER_NUMBER.search(name)))
