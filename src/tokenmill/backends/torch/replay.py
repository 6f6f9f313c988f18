"""Runs the steps of a program in fixed shapes, and replays their launches as graphs.

A step is one graph, unless some operation needs the batch on the host or waits for other ranks.
Such an operation runs between two graphs, on the batch without its padding.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from tokenmill.backends.named_inputs import values_of
from tokenmill.backends.torch import graphs
from tokenmill.backends.torch.inputs import Inputs, NeedsHostError, flattened, views_of
from tokenmill.backends.torch.padding import Padding, StepShape
from tokenmill.backends.torch.plain import PlainRun
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.ops import Op, Value
from tokenmill.ir.ops.input import Input
from tokenmill.ir.plan import ModelPlan

logger = logging.getLogger(__name__)

_TYPES = {"f32": torch.float32, "i32": torch.int32}


@dataclass(frozen=True)
class _HostOperation:
    """An operation between two graphs, with the buffers through which its values pass."""

    op: Op
    operands: dict[Value, torch.Tensor]
    results: dict[Value, torch.Tensor]

    def run(self, run: PlainRun) -> None:
        batch = run.inputs.batch
        run.results = {
            value.source: buffer[: _rows_of(value, batch)]
            for value, buffer in self.operands.items()
        }
        run.execute(self.op)
        for value, buffer in self.results.items():
            buffer[: _rows_of(value, batch)] = run.held(value)


@dataclass
class _Recording:
    """What is kept for one shape. There is one more graph than host operations, or none."""

    flat: torch.Tensor
    inputs: Inputs
    host_operations: list[_HostOperation] = field(default_factory=list)
    replays: list[graphs.Work] = field(default_factory=list)

    def replay(self) -> Iterator[_HostOperation]:
        self.replays[0]()
        for operation, replay in zip(self.host_operations, self.replays[1:], strict=True):
            yield operation
            replay()


class Replayer:
    def __init__(
        self,
        plan: ModelPlan,
        capacity: Capacity,
        target: Target,
        start: Callable[[Inputs], PlainRun],
    ) -> None:
        """`start` begins a run of the plan's main program."""
        self.padding = Padding(plan, capacity, target)
        self._program = plan.programs["main"]
        self._target = target
        self._start = start
        self._most_rows = {"tokens": capacity.rows, "outputs": capacity.out_rows}
        self._recorder = graphs.recorder_for(target)
        self._recordings: dict[StepShape, _Recording] = {}
        self._buffers: dict[object, torch.Tensor] = {}
        inputs = [op for op in self._program.ops if isinstance(op, Input)]
        self._named = {op: self._buffer(op.name, op.out) for op in inputs}
        self._outputs = {
            name: self._buffer(("output", name), value, torch.float32)
            for name, value in self._program.outputs.items()
        }
        self._sampled = torch.zeros(capacity.out_rows, dtype=torch.int32, device=target.device)

    def run(self, batch: Batch, shape: StepShape) -> list[torch.Tensor]:
        """The program's outputs, which are valid until the next run."""
        recording = self._load(batch, shape)
        steps = recording.replay() if recording.replays else self._launch(recording.inputs)
        on_host, operations = None, []
        for operation in steps:
            on_host = on_host or self._start(Inputs.of(self.unchained(batch), self._target))
            operation.run(on_host)
            operations.append(operation)
        if not recording.replays:  # This run has compiled the kernels, which a capture cannot.
            recording.host_operations = operations
            self._record(recording)
        outputs = self._program.outputs.items()
        return [self._outputs[name][: _rows_of(value, batch)] for name, value in outputs]

    def keep_sampled(self, tokens: torch.Tensor) -> None:
        """Keep a step's tokens on the device, for the chained rows of the next."""
        self._sampled[: len(tokens)] = tokens

    def unchained(self, batch: Batch) -> Batch:
        """The batch with the tokens of its chained rows, for which the host must wait."""
        if batch.token_sources is None:
            return batch
        tokens, (rows, sources) = batch.tokens.copy(), batch.token_sources.T
        tokens[rows] = np.maximum(0, self._sampled.cpu().numpy()[sources])
        return replace(batch, tokens=tokens, token_sources=None)

    def _load(self, batch: Batch, shape: StepShape) -> _Recording:
        """Put the batch at the addresses that the shape's graphs read."""
        arrays, staged = self.padding.pad(batch, shape), self._target.staged
        values = staged(flattened(arrays))
        if shape not in self._recordings:
            flat = torch.empty_like(values, device=self._target.device)
            tables = {f"table {n}": own.on_device for n, own in enumerate(self.padding.tables)}
            features = None
            if shape.feature_width is not None:
                features = self._zeros("features", "tokens", shape.feature_width, torch.float32)
            named = {op.name: buffer[: shape.rows] for op, buffer in self._named.items()}
            inputs = Inputs(None, views_of(flat, arrays) | tables, shape.tile_rows, features, named)
            self._recordings[shape] = _Recording(flat, inputs)
        recording = self._recordings[shape]
        recording.flat.copy_(values, non_blocking=True)
        for op, buffer in self._named.items():
            own = buffer[: len(batch.tokens)]
            if op.default == "zeros" and op.name not in batch.inputs:
                own.zero_()  # A prompt's would be hundreds of megabytes to upload.
            else:
                own.copy_(staged(values_of(op, batch)), non_blocking=True)
        if batch.features is not None and (features := recording.inputs.features) is not None:
            features[: len(batch.features)].copy_(staged(batch.features), non_blocking=True)
        return recording

    def _launch(self, inputs: Inputs) -> Iterator[_HostOperation]:
        """Launch a step's kernels, and pause wherever the caller must run an operation."""
        tokens, sources = inputs.arrays["tokens"], inputs.arrays["token_sources"]
        sampled = self._sampled.index_select(0, sources.clamp(min=0)).clamp(min=0)
        tokens.copy_(torch.where(sources < 0, tokens, sampled))
        rows = {"tokens": len(tokens), "outputs": len(inputs.arrays["out_rows"])}
        run = self._start(inputs)
        for op in run.operations():
            try:
                run.execute(op)
                continue
            except NeedsHostError:
                operation = self._hand_over(run, op)
            yield operation
            for value, buffer in operation.results.items():
                run.results[value.source] = buffer[: rows[value.rows]].clone()
        for name, value in self._program.outputs.items():
            self._outputs[name][: rows[value.rows]] = run.held(value)

    def _hand_over(self, run: PlainRun, op: Op) -> _HostOperation:
        """Copy an operation's operands out of the graphs' working memory."""
        operands = {}
        for number, value in enumerate(run.operands(op)):
            held = run.results[value.source]
            buffer = self._zeros(("operand", number), value.rows, held.shape[1], held.dtype)
            buffer[: len(held)] = held
            operands[value] = buffer
        outputs = enumerate(op.outputs())
        results = {value: self._buffer(("result", number), value) for number, value in outputs}
        return _HostOperation(op, operands, results)

    def _record(self, recording: _Recording) -> None:
        if self._recorder is None:
            return
        stretch = partial(next, self._launch(recording.inputs), None)
        try:
            recording.replays = self._recorder.record(
                [stretch] * (len(recording.host_operations) + 1)
            )
        except RuntimeError as error:
            self._recorder = None
            logger.warning("Steps of further sizes will run slower, without graphs: %s", error)

    def _buffer(self, role: object, value: Value, kind: torch.dtype | None = None) -> torch.Tensor:
        return self._zeros(role, value.rows, value.width, kind or _TYPES[value.dtype])

    def _zeros(self, role: object, rows: str, width: int, kind: torch.dtype) -> torch.Tensor:
        """A buffer at a fixed address, which all shapes and layers share."""
        if (key := (role, rows, width, kind)) not in self._buffers:
            size = (self._most_rows[rows], width)
            self._buffers[key] = torch.zeros(size, dtype=kind, device=self._target.device)
        return self._buffers[key]


def _rows_of(value: Value, batch: Batch) -> int:
    return len(batch.tokens if value.rows == "tokens" else batch.out_rows)
