"""Runs batches on a WebGPU device, in slices of rows."""

import contextlib
from collections.abc import Generator, Iterator

import numpy as np
import wgpu

from tokenmill.backends.batch_slices import rows_of, sequences_and_places
from tokenmill.backends.cpu.running import HostSampler
from tokenmill.backends.named_inputs import values_of
from tokenmill.backends.reference.formulas import cosines_and_sines, position_scales
from tokenmill.backends.wgpu.gpu import SECONDS_A_SUBMISSION, Buffer, Gpu
from tokenmill.backends.wgpu.lowering import FIELDS, MOST_ROWS, Lowered, Resources, Size
from tokenmill.backends.wgpu.weights import pieces_of
from tokenmill.contracts.backend import Capacity, WeightSource
from tokenmill.contracts.batch import MOST_EXTRA_PAGES, Batch
from tokenmill.contracts.errors import EngineDeadError
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS, KeysAndValues, LayerState


def layer_page_bytes(layer: LayerState) -> int:
    assert isinstance(layer, KeysAndValues)
    return 2 * 2 * layer.heads * PAGE_TOKENS * layer.head_size


class WgpuExecutor:
    def __init__(
        self, gpu: Gpu, plan: ModelPlan, weights: WeightSource, capacity: Capacity
    ) -> None:
        self.gpu = gpu
        self._plan = plan
        self._sampler = HostSampler()
        self._taps: list[F32] = []
        self._page_sizes = [list(map(layer_page_bytes, group.layers)) for group in plan.state]
        self._staging = gpu.buffer(max((max(sizes) for sizes in self._page_sizes), default=0))
        specs = plan.weights.items()
        embeds = (op for own in plan.programs.values() for op in own.ops if isinstance(op, Embed))
        self._resources = Resources(
            gpu=gpu,
            vectors={n: gpu.upload(weights.vector(n)) for n, spec in specs if not spec.columns},
            vector_sizes={name: spec.rows for name, spec in specs},
            matrices={
                name: list(pieces_of(gpu, weights.parts(name), spec.columns))
                for name, spec in specs
                if spec.columns
            },
            caches=[
                [gpu.buffer(pages * size) for size in sizes]
                for sizes, pages in zip(self._page_sizes, capacity.pages, strict=True)
            ],
            batch=gpu.buffer(4 * MOST_ROWS * len(FIELDS)),
            # A row has its sequence's table, up to its own page.
            tables=[
                gpu.buffer(4 * MOST_ROWS * (plan.context_window // PAGE_TOKENS + 2))
                for _ in plan.state
            ],
            extra_pages=[gpu.buffer(4 * MOST_ROWS * MOST_EXTRA_PAGES) for _ in plan.state],
            features=gpu.buffer(4 * MOST_ROWS * max((op.out.width for op in embeds), default=1)),
        )
        self._programs = {n: Lowered(self._resources, own) for n, own in plan.programs.items()}

    def forward(self, batch: Batch) -> F32:
        with _alive():
            self._copy_pages(batch)
            logits, *self._taps = self._run("main", batch)
        return logits

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        return self._sampler.sample(self.forward(batch), sampling)

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        yield from ()  # Only a draft head has other programs, and they are short.
        return self.run_program(program, batch)

    def run_program(self, program: str, batch: Batch) -> F32:
        with _alive():
            return self._run(program, batch)[0]

    def tapped(self, batch: Batch) -> F32:
        return np.hstack(self._taps)

    def export_page(self, group: int, page: int) -> memoryview:
        with _alive():
            layers = [
                self.gpu.read(cache, page * size, size) for cache, size in self._layers(group)
            ]
        return memoryview(b"".join(layers))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)
        for cache, size in self._layers(group):
            self.gpu.write(cache, rest[:size], page * size)
            rest = rest[size:]

    def _layers(self, group: int) -> Iterator[tuple[Buffer, int]]:
        return zip(self._resources.caches[group], self._page_sizes[group], strict=True)

    def _copy_pages(self, batch: Batch) -> None:
        moves = [
            (cache, source * size, target * size, size)
            for group, source, target in batch.copies.tolist()
            for cache, size in self._layers(group)
        ]
        if moves:
            self.gpu.copy(moves, self._staging)

    def _run(self, name: str, batch: Batch) -> list[F32]:
        program, slices, start = self._programs[name], [], 0
        while start < len(batch.tokens):
            own = self._next_slice(program, batch, start)
            self._upload(program, own)
            size = _size_of(own)
            self.gpu.run(program.dispatches(size))
            outputs = self._plan.programs[name].outputs.values()
            slices.append([self._read(program, value, size.rows[value.rows]) for value in outputs])
            start += len(own.tokens)
        return [np.vstack(parts) for parts in zip(*slices, strict=True)]

    def _next_slice(self, program: Lowered, batch: Batch, start: int) -> Batch:
        """As many rows as leave each dispatch within the time of a submission, and at least one."""
        rows = min(MOST_ROWS, len(batch.tokens) - start)
        while True:
            own = rows_of(batch, start, start + rows)
            dispatches = program.dispatches(_size_of(own)) if rows > 1 else ()
            if all(one.work <= self.gpu.rate * SECONDS_A_SUBMISSION for one in dispatches):
                return own
            rows //= 2

    def _upload(self, program: Lowered, batch: Batch) -> None:
        gpu, resources = self.gpu, self._resources
        sequences, places = sequences_and_places(batch)
        width, extra = places.max() // PAGE_TOKENS + 1, batch.extra_pages
        given = {
            "tokens": batch.tokens,
            "positions": batch.positions,
            "token_types": batch.token_types,
            "out_rows": batch.out_rows,
            "sequences": sequences * width,
            "places": places,
            "sources": None if batch.source_lens is None else batch.source_lens[sequences],
            "extras": None if extra is None else np.full_like(places, extra.shape[2]),
        }
        fields = np.zeros((len(FIELDS), MOST_ROWS), np.int32)
        for row, name in zip(fields, FIELDS, strict=True):
            if (values := given[name]) is not None:
                row[: len(values)] = values
        gpu.write(resources.batch, fields)
        for buffer, table in zip(resources.tables, batch.block_tables, strict=False):
            gpu.write(buffer, table[:, :width])
        if extra is not None:
            for buffer, pages in zip(resources.extra_pages, extra, strict=False):
                gpu.write(buffer, pages)
        if batch.features is not None:
            gpu.write(resources.features, batch.features[np.maximum(0, -1 - batch.tokens)])
        for named, buffer in program.inputs.items():
            gpu.write(buffer, values_of(named, batch))
        for op, buffer in program.from_positions:
            if isinstance(op, Rotation):
                gpu.write(buffer, cosines_and_sines(op, batch.positions[:, None]))
            else:
                gpu.write(buffer, position_scales(op, batch.positions))

    def _read(self, program: Lowered, value: Value, rows: int) -> F32:
        buffer, stride = program.place_of(value)
        data = self.gpu.read(buffer, 0, 4 * rows * stride) if rows else b""
        whole = np.frombuffer(data, np.float32).reshape(rows, stride)
        return whole[:, value.start : value.start + value.width]


def _size_of(batch: Batch) -> Size:
    rows = {"tokens": len(batch.tokens), "outputs": len(batch.out_rows)}
    context = int((batch.past_lens + np.diff(batch.row_starts)).max())
    return Size(rows, context, batch.features is not None)  # type: ignore[arg-type]


@contextlib.contextmanager
def _alive() -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, RuntimeError) as error:
        raise EngineDeadError(
            f"The GPU was lost, or has failed: {' '.join(str(error).split())}"
        ) from error
