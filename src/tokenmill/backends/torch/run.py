"""What an operation can read while a program runs on a torch device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from tokenmill.backends.recurrent_pages import recurrent_pages
from tokenmill.backends.torch.host_experts import HostExperts
from tokenmill.backends.torch.inputs import Inputs
from tokenmill.backends.torch.state import StatePages
from tokenmill.backends.torch.target import Target
from tokenmill.backends.torch.weights import DeviceMatrix, DeviceWeights, joined
from tokenmill.ir.ops import Op, Program, Value

SumOverRanks = Callable[[torch.Tensor], None]
"""An all-reduce in place."""


@dataclass
class Model:
    """What stays the same from run to run."""

    target: Target
    weights: DeviceWeights
    state: Sequence[StatePages]
    rank: int = 0
    all_reduce: SumOverRanks | None = None
    host_experts: HostExperts | None = None
    """Runs the mixtures whose stacks are not among `weights`."""
    _constants: dict[tuple[float, ...], torch.Tensor] = field(default_factory=dict)

    def constant(self, values: tuple[float, ...]) -> torch.Tensor:
        """The values on the device. They are kept, since a CUDA graph cannot hold an upload."""
        if values not in self._constants:
            self._constants[values] = torch.tensor(values, dtype=torch.float32).to(
                self.target.device
            )
        return self._constants[values]


@dataclass
class Run:
    """One program on one batch.

    A value may be held in a half type, where only products read it or one has made it.
    """

    model: Model
    inputs: Inputs
    program: Program
    results: dict[int, torch.Tensor] = field(default_factory=dict)

    def held(self, value: Value) -> torch.Tensor:
        """In whichever type it has."""
        return self.results[value.source][:, value.start : value.start + value.width]

    def read(self, value: Value, rows: slice | None = None) -> torch.Tensor:
        """In float32."""
        return (self.held(value) if rows is None else self.held(value)[rows]).float()

    def vector(self, name: str | None) -> torch.Tensor | None:
        return None if name is None else self.model.weights.vectors[name]

    def product(self, parts: Sequence[DeviceMatrix], x: torch.Tensor) -> torch.Tensor:
        """x @ matrix.T, for a matrix whose parts each have their own format and column order."""
        return joined([self.multiply(p, x if p.order is None else x[:, p.order]) for p in parts])

    def multiply(self, matrix: DeviceMatrix, x: torch.Tensor) -> torch.Tensor:
        return matrix.multiply(x)

    def sequences(self) -> Iterator[tuple[int, slice]]:
        """Each sequence's number and rows."""
        return enumerate(slice(*ends) for ends in pairwise(self.inputs.batch.row_starts.tolist()))

    def scan(self, op: Op, advance: Callable[[torch.Tensor, slice], torch.Tensor]) -> torch.Tensor:
        """Runs a recurrent operation. `advance` updates a state by some rows, and gives theirs."""
        assert op.slot is not None
        (pages,), results = self.model.state[op.slot.group].layers[op.slot.layer], []
        for sequence, rows in self.sequences():
            own, start = recurrent_pages(self.inputs.batch, op.slot.group, sequence), rows.start
            state = torch.zeros_like(pages[0]) if own.first is None else pages[own.first].clone()
            for last, targets in sorted(own.after_row.items()):
                results.append(advance(state, slice(start, last + 1)))
                for page in targets:
                    pages[page] = state
                start = last + 1
        return torch.cat(results)
