"""Holds a model in NumPy, with dequantized weights."""

from collections.abc import Generator

import numpy as np

from tokenmill.backends.reference.attention import page_shape
from tokenmill.backends.reference.formulas import OPERATIONS, run_program
from tokenmill.backends.reference.run import Run
from tokenmill.backends.reference.sampling import sample
from tokenmill.contracts.backend import Capacity, Footprint, WeightSource
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import BlockKeys, KeysAndValues, LayerState
from tokenmill.ir.weights import WeightSpec, unstacked
from tokenmill.quant.formats import in_input_order
from tokenmill.system import host


class ReferenceBackend:
    description = "reference (NumPy)"
    kernels = arithmetic = f"NumPy {np.__version__}"
    has_own_memory = is_software = False

    def available_memory(self) -> int:
        return host.available_memory()

    def refusal(self, plan: ModelPlan) -> str | None:
        return OPERATIONS.refusal(plan)

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        buffers = 0
        for name, program in plan.programs.items():
            counts = dict(zip(("tokens", "outputs"), capacity.rows_of(name, program), strict=True))
            buffers += sum(
                4 * counts[out.rows] * out.width for op in program.ops for out in op.outputs()
            )
        return Footprint(
            weights=sum(
                4 * spec.rows * (spec.columns or 1) for spec in unstacked(plan.weights).values()
            ),
            buffers=buffers,
            pages=tuple(sum(_new_pages(s, 1).nbytes for s in group.layers) for group in plan.state),
        )

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: object = None
    ) -> "ReferenceExecutor":
        OPERATIONS.require(plan, self.description)
        return ReferenceExecutor(plan, weights, capacity)


def _new_pages(layer: LayerState, pages: int) -> F32:
    if isinstance(layer, BlockKeys):
        return np.zeros((pages, layer.page_keys, layer.size), np.float32)
    shape = page_shape(layer) if isinstance(layer, KeysAndValues) else layer.shape
    return np.zeros((pages, *shape), np.float32)


def _dequantized(name: str, spec: WeightSpec, source: WeightSource) -> F32:
    if spec.members is not None:
        return np.stack([_dequantized(*spec.member(n), source) for n in range(spec.members)])
    if spec.columns is None:
        return source.vector(name)
    slabs = [
        in_input_order(slab.dequantize(), part.order)
        for part in source.parts(name)
        for slab in part.slabs()
    ]
    return np.concatenate(slabs)


class ReferenceExecutor:
    def __init__(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> None:
        self._plan = plan
        self._taps: list[F32] = []
        self._state = [
            [_new_pages(layer, pages) for layer in group.layers]
            for group, pages in zip(plan.state, capacity.pages, strict=True)
        ]
        self._weights = {n: _dequantized(n, spec, weights) for n, spec in plan.weights.items()}

    def forward(self, batch: Batch) -> F32:
        return self._run("main", batch)

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        return sample(self.forward(batch), sampling)

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        yield from ()  # It never pauses.
        return self._run(program, batch)

    def tapped(self, batch: Batch) -> F32:
        return np.hstack(self._taps)

    def export_page(self, group: int, page: int) -> memoryview:
        return memoryview(b"".join(layer[page].tobytes() for layer in self._state[group]))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        values = np.frombuffer(data, np.float32)
        for layer in self._state[group]:
            layer[page].flat, values = values[: layer[page].size], values[layer[page].size :]

    def _run(self, program: str, batch: Batch) -> F32:
        for group, source, target in batch.copies:
            for layer in self._state[group]:
                layer[target] = layer[source]
        traced, run = (
            self._plan.programs[program],
            Run(self._plan, self._weights, self._state, batch),
        )
        # Overflow and NaN show in the logits, where the sampler reports them.
        with np.errstate(all="ignore"):
            run_program(run, traced)
        if program == "main":
            self._taps = list(map(run.read, traced.taps))
        return run.read(traced.result)
