"""Runs a `LoweredModel` on a WebGPU device, stage by stage and in slices of rows."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import wgpu

from tokenmill.backends.cpu.running import HostSampler
from tokenmill.backends.named_inputs import values_of
from tokenmill.backends.wgpu.batch_words import batch_words, longest_context
from tokenmill.backends.wgpu.gpu import SECONDS_A_SUBMISSION, Buffer, Command, Gpu, Kernel
from tokenmill.backends.wgpu.lowered import Dispatch, LoweredModel, Output
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import EngineDeadError
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32, indices
from tokenmill.ir.ops import NUMPY_TYPES
from tokenmill.ir.ops.input import Input
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS, pages_for

# Launching a dispatch takes as long as many multiplications.
_WORK_A_DISPATCH = 20_000
# Attention visits so many at once.
_FEWEST_PLACES = 64
# Fewer rows take no less time, since they leave a product's tile partly empty.
_FEWEST_ROWS = 8
_MOST_WAITING_BYTES = 64 << 20

_Stage = Sequence[tuple[Dispatch, Kernel]]


class _Slice(NamedTuple):
    tokens: range
    outputs: range

    @classmethod
    def of(cls, batch: Batch, start: int, stop: int) -> "_Slice":
        return cls(range(start, stop), range(*batch.out_rows.searchsorted([start, stop])))


class WgpuExecutor:
    def __init__(self, gpu: Gpu, plan: ModelPlan, model: LoweredModel) -> None:
        self.gpu, self._model = gpu, model
        self._sampler = HostSampler()
        self._taps: list[F32] = []
        self._inputs = {
            name: [op for op in program.ops if isinstance(op, Input)]
            for name, program in plan.programs.items()
        }
        self._buffers = [gpu.buffer(buffer.size) for buffer in model.buffers]
        self._upload_weights()
        sizes = (layer.page_bytes for group in model.state for layer in group.layers)
        self._staging = gpu.buffer(max(sizes, default=0))
        self._stages = {
            name: [[(one, self._kernel(one)) for one in stage] for stage in program.stages]
            for name, program in model.programs.items()
        }

    def forward(self, batch: Batch) -> F32:
        try:
            next(self.encode("main", batch, math.inf))
        except StopIteration as finished:
            logits: F32 = finished.value
            return logits
        raise AssertionError("a run without a limit has paused")

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        return self._sampler.sample(self.forward(batch), sampling)

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        lowered, stages = self._model.programs[program], self._stages[program]
        for rows, count in (("tokens", len(batch.tokens)), ("outputs", len(batch.out_rows))):
            if count > (most := lowered.most_rows[rows]):
                raise ValueError(f"a batch of {program} has at most {most} {rows}")
        # A slice computes the output rows among its tokens, so those must be in order.
        out_rows, order = np.unique(batch.out_rows, return_inverse=True)
        batch = replace(batch, out_rows=out_rows)
        with _alive():
            self._copy_pages(batch)
            words = self._upload(program, batch)
            bound, slices = self.gpu.bind_batch(words), []
            began = time.monotonic()
            for stage, own, is_last in self._slices(stages, batch, lowered.slice_rows, seconds):
                if time.monotonic() - began > seconds:
                    yield
                    began = time.monotonic()
                ends = [own.tokens.start, own.tokens.stop, own.outputs.start, own.outputs.stop]
                self.gpu.write(words, indices(ends))
                self.gpu.run(_commands(stage, batch, own), bound)
                if is_last:
                    slices.append([self._read(output, own) for output in lowered.outputs.values()])
        result, *taps = (
            np.vstack(parts)[order if output.rows == "outputs" else slice(None)]
            for output, *parts in zip(lowered.outputs.values(), *slices, strict=True)
        )
        if program == "main":
            self._taps = taps
        return result

    def interrupt(self, program: str, rows: int) -> Callable[[], None]:
        moves = []
        with _alive():
            for index, row_bytes in self._model.programs[program].carried:
                buffer = self._buffers[index]
                size = min(buffer.size, row_bytes * PAGE_TOKENS * pages_for(rows))
                moves.append((buffer, self.gpu.buffer(size), size))
            self.gpu.copy((buffer, 0, saved, 0, size) for buffer, saved, size in moves)

        def restore() -> None:
            with _alive():
                self.gpu.copy((saved, 0, buffer, 0, size) for buffer, saved, size in moves)

        return restore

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

    def _upload_weights(self) -> None:
        chunks, waiting = self._model.contents(), 0
        for buffer, described in zip(self._buffers, self._model.buffers, strict=True):
            done = 0
            while described.has_content and done < described.size:
                chunk = next(chunks)
                self.gpu.write(buffer, chunk, done)
                done, waiting = done + len(chunk), waiting + len(chunk)
                if waiting > _MOST_WAITING_BYTES:
                    self.gpu.wait()  # Frees the copies that wait to be sent.
                    waiting = 0
        if next(chunks, None) is not None:
            raise ValueError("the weights are larger than their buffers")

    def _kernel(self, dispatch: Dispatch) -> Kernel:
        buffers = [self._buffers[index] for index in dispatch.buffers]
        return self.gpu.kernel(self._model.shaders[dispatch.shader], dispatch.numbers, buffers)

    def _layers(self, group: int) -> Iterator[tuple[Buffer, int]]:
        for layer in self._model.state[group].layers:
            yield self._buffers[layer.buffer], layer.page_bytes

    def _copy_pages(self, batch: Batch) -> None:
        """One buffer cannot be both ends of a copy."""
        moves = []
        for group, source, target in batch.copies.tolist():
            for cache, size in self._layers(group):
                moves.append((cache, source * size, self._staging, 0, size))
                moves.append((self._staging, 0, cache, target * size, size))
        if moves:
            self.gpu.copy(moves)

    def _upload(self, program: str, batch: Batch) -> Buffer:
        """Returns a buffer of the batch's own, so that another batch may run while it pauses."""
        lowered = self._model.programs[program]
        if batch.features is not None and lowered.features is not None and batch.tokens.min() < 0:
            features = batch.features[np.maximum(0, -1 - batch.tokens)]
            self.gpu.write(self._buffers[lowered.features], features.astype(np.float32, copy=False))
        for op in self._inputs[program]:
            values = values_of(op, batch).astype(NUMPY_TYPES[op.dtype], copy=False)
            self.gpu.write(self._buffers[lowered.inputs[op.name]], values)
        return self.gpu.upload(batch_words(batch, [group.kind for group in self._model.state]))

    def _slices(
        self, stages: Sequence[_Stage], batch: Batch, most_rows: int, seconds: float
    ) -> Iterator[tuple[_Stage, _Slice, bool]]:
        """Each slice of each stage, and whether that stage is the last."""
        rows, joined = len(batch.tokens), [one for stage in stages for one in stage]
        if rows == 1 or self._slice_stop(joined, batch, 0, most_rows, seconds) == rows:
            yield joined, _Slice.of(batch, 0, rows), True
            return
        for stage in stages:
            start = 0
            while start < rows:
                stop = self._slice_stop(stage, batch, start, most_rows, seconds)
                yield stage, _Slice.of(batch, start, stop), stage is stages[-1]
                start = stop

    def _slice_stop(
        self, stage: _Stage, batch: Batch, start: int, most_rows: int, seconds: float
    ) -> int:
        """The slice leaves each dispatch within a submission's time, and all within `seconds`."""
        context, budget = longest_context(batch), self.gpu.rate * SECONDS_A_SUBMISSION
        fitting, token_work = {"tokens": most_rows, "outputs": most_rows}, 1.0
        for dispatch, _ in stage:
            if dispatch.needs != "one row":
                work = _work_of(dispatch, context)
                rows = int((budget - _WORK_A_DISPATCH) / work) * dispatch.rows_per_group
                fitting[dispatch.rows] = max(1, min(fitting[dispatch.rows], rows))
                token_work += work / dispatch.rows_per_group * (dispatch.rows == "tokens")
        in_time = max(_FEWEST_ROWS, self.gpu.rate * seconds / token_work)
        stop = min(len(batch.tokens), start + int(min(fitting["tokens"], in_time)))
        left_out = batch.out_rows[batch.out_rows.searchsorted(start) + fitting["outputs"] :]
        return min(stop, int(left_out[0])) if len(left_out) else stop

    def _read(self, output: Output, own: _Slice) -> F32:
        rows, row_bytes = getattr(own, output.rows), 4 * output.stride
        start, size = row_bytes * rows.start * output.is_whole, row_bytes * len(rows)
        data = self.gpu.read(self._buffers[output.buffer], start, size) if rows else b""
        whole = np.frombuffer(data, np.float32).reshape(len(rows), output.stride)
        return whole[:, output.start : output.start + output.width]


def _work_of(dispatch: Dispatch, context: int) -> float:
    if not dispatch.most_places:
        return dispatch.work
    return dispatch.work * max(_FEWEST_PLACES, min(context, dispatch.most_places))


def _commands(stage: _Stage, batch: Batch, own: _Slice) -> Iterator[Command]:
    tokens, context = slice(own.tokens.start, own.tokens.stop), longest_context(batch)
    present: set[str | None] = {None}
    if batch.features is not None and batch.tokens[tokens].min() < 0:
        present.add("features")
    if batch.adapters is not None:
        present.update(f"adapter {number}" for number in np.unique(batch.adapters[tokens]))
    for dispatch, kernel in stage:
        rows = len(getattr(own, dispatch.rows))
        count = "one row" if rows == 1 else "several rows"
        if rows and (dispatch.needs in present or dispatch.needs == count):
            row_groups = -(-rows // dispatch.rows_per_group)
            work = _WORK_A_DISPATCH + row_groups * _work_of(dispatch, context)
            yield Command(kernel, (dispatch.groups[0], row_groups, dispatch.groups[1]), work)


@contextlib.contextmanager
def _alive() -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, RuntimeError) as error:
        raise EngineDeadError(
            f"The GPU was lost, or has failed: {' '.join(str(error).split())}"
        ) from error
