"""Holds a model in NumPy, with dequantized weights."""

from collections.abc import Generator

import numpy as np

from tokenmill.backends import host
from tokenmill.backends.reference.interpreter import Interpreter
from tokenmill.backends.reference.sampling import sample
from tokenmill.contracts.backend import Capacity, Footprint, WeightSource
from tokenmill.contracts.batch import F32, PAGE_TOKENS, Batch
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import HeadMatrices, KeysAndValues, LatestRows, LayerState
from tokenmill.quant.formats import in_input_order


class ReferenceBackend:
    description = "reference (NumPy)"
    kernels = arithmetic = f"NumPy {np.__version__}"
    has_own_memory = is_software = False

    def available_memory(self) -> int:
        return host.available_memory()

    def refusal(self, plan: ModelPlan) -> str | None:
        return None

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        buffers = 0
        for name, program in plan.programs.items():
            counts = dict(zip(("tokens", "outputs"), capacity.rows_of(name), strict=True))
            buffers += sum(4 * counts[op.out.rows] * op.out.width for op in program.ops)
        return Footprint(
            weights=sum(4 * spec.rows * (spec.columns or 1) for spec in plan.weights.values()),
            buffers=buffers,
            pages=tuple(sum(_new_pages(s, 1).nbytes for s in group.layers) for group in plan.state),
        )

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: object = None
    ) -> "ReferenceExecutor":
        return ReferenceExecutor(plan, weights, capacity)


def _new_pages(layer: LayerState, pages: int) -> F32:
    match layer:
        case KeysAndValues():
            return np.zeros((pages, PAGE_TOKENS, 2, layer.heads, layer.head_size), np.float32)
        case LatestRows():
            return np.zeros((pages, layer.rows, layer.width), np.float32)
        case HeadMatrices():
            return np.zeros((pages, layer.heads, layer.key_size, layer.value_size), np.float32)


class ReferenceExecutor:
    def __init__(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> None:
        self._plan = plan
        self._taps: list[F32] = []
        self._state = [
            [_new_pages(layer, pages) for layer in group.layers]
            for group, pages in zip(plan.state, capacity.pages, strict=True)
        ]
        self._weights: dict[str, F32] = {}
        for name, spec in plan.weights.items():
            if spec.columns is None:
                self._weights[name] = weights.vector(name)
            else:
                slabs = [
                    in_input_order(slab.dequantize(), part.order)
                    for part in weights.parts(name)
                    for slab in part.slabs()
                ]
                self._weights[name] = np.concatenate(slabs)

    def forward(self, batch: Batch) -> F32:
        return self._run("main", batch)

    def step(self, batch: Batch, how: SampleRows) -> Records:
        return sample(self.forward(batch), how)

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
        # Overflow and NaN show in the logits, where the sampler reports them.
        with np.errstate(all="ignore"):
            interpreter = Interpreter(self._weights, self._plan.state, self._state, batch)
            result = interpreter.run(self._plan.programs[program])
        if program == "main":
            self._taps = list(map(interpreter.read, self._plan.programs[program].taps))
        return result
