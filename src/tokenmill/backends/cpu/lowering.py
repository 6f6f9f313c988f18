"""Turns a traced program into a native one over preallocated buffers."""

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import replace

import numpy as np

from tokenmill.backends.cpu.memory import allocate
from tokenmill.backends.cpu.packing import PANEL_ROWS
from tokenmill.backends.cpu.state import StatePages
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.contracts.batch import F32, indices
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program, Value
from tokenmill.ir.passes import Buffer, assign_buffers, fuse_linears
from tokenmill.native import _native

_NO_SLOT = -1


def optimize(program: Program, parts_of: Callable[[str], Sized]) -> Program:
    def can_gate(linear: ops.Linear) -> bool:
        is_whole = len(parts_of(linear.weight)) == 1
        return is_whole and linear.bias is None and linear.out.width % PANEL_ROWS == 0

    return fuse_linears(program, can_gate)


def buffers_of(program: Program) -> Iterator[Buffer]:
    yield from assign_buffers(program).values()
    for op in program.ops:
        for branch in filter(None, op.programs) if isinstance(op, ops.Branches) else ():
            yield from _branch_buffers(branch).values()


def _branch_buffers(branch: Program) -> dict[int, Buffer]:
    """Branches run one at a time, so all share their buffers, and have the same two ends."""
    own = {key: replace(b, index=-3 - b.index) for key, b in assign_buffers(branch).items()}
    for index, end in ((-1, branch.ops[0].out), (-2, branch.result)):
        own[end.source] = Buffer(index, "tokens", end.width)
    return own


def buffer_bytes(buffer: Buffer, rows: int, out_rows: int) -> int:
    if buffer.index < 0:  # A branch takes either set of rows.
        return 4 * buffer.width * max(rows, out_rows)
    return 4 * buffer.width * (rows if buffer.rows == "tokens" else out_rows)


class Lowering:
    def __init__(
        self,
        device: _native.Device,
        weights: PackedWeights,
        state: Sequence[StatePages],
        buffer_of: dict[int, Buffer],
        arrays: dict[Buffer, F32],
        ranks: _native.Communicator | None = None,
    ) -> None:
        self._device = device
        self._weights = weights
        self._state = state
        self._buffer_of = buffer_of
        self._arrays = arrays
        self._ranks = ranks

    @staticmethod
    def allocate_buffers(program: Program, rows: int, out_rows: int) -> dict[Buffer, F32]:
        return {
            buffer: allocate(buffer_bytes(buffer, rows, out_rows))
            .view(np.float32)
            .reshape(-1, buffer.width)
            for buffer in set(buffers_of(program))
        }

    def view(self, value: Value) -> F32:
        array = self._arrays[self._buffer_of[value.source]]
        return array[:, value.start : value.start + value.width]

    def lower(self, operations: Sequence[Op]) -> _native.Program:
        program = _native.Program(self._device)
        for op in operations:
            self._emit(program, op)
        return program

    def instruction_count(self, op: Op) -> int:
        return len(self._weights.parts(op.weight)) if isinstance(op, ops.Linear) else 1

    def _optional(self, value: Value | None) -> F32 | None:
        return None if value is None else self.view(value)

    def _vector(self, name: str | None) -> F32 | None:
        return None if name is None else self._weights.vector(name)

    def _emit(self, program: _native.Program, op: Op) -> None:
        view, rows, out = self.view, _native.RowSet[op.out.rows], self.view(op.out)
        match op:
            case ops.Input():
                pass
            case ops.Embed():
                table = None if op.table is None else self._weights.parts(op.table)[0].matrix
                program.embed(table, _native.EmbedIndex[op.index], op.offset, out)
            case ops.Constant():
                program.constant(rows, self._weights.vector(op.weight), out)
            case ops.Linear():
                self._linear(program, op)
            case ops.Activate():
                function = _native.Activation[op.function]
                program.activate(rows, function, view(op.x), op.before, op.after, out)
            case ops.Gate():
                program.gate(rows, _native.Activation[op.function], view(op.x), out)
            case ops.Combine():
                program.combine(rows, _native.Combination[op.how], view(op.a), view(op.b), out)
            case ops.Norm():
                weight, bias = self._vector(op.weight), self._vector(op.bias)
                program.norm(rows, view(op.x), weight, bias, op.group, op.epsilon, op.centers, out)
            case ops.Rotation():
                program.rotation(
                    np.array(op.frequencies, np.float32).tolist(), float(op.scale), out
                )
            case ops.Rope():
                program.rope(view(op.x), view(op.rotation), op.head_size, op.pairs_neighbours, out)
            case ops.Attention():
                self._attention(program, op)
            case ops.Convolve():
                state = self._state[op.slot.group].layer(op.slot.layer)
                program.convolve(view(op.x), self._taps(op), op.slot.group, state, out)
            case ops.Recurrence():
                inputs = view(op.queries), view(op.keys), view(op.values), view(op.decay)
                gates = self._optional(op.strength), self._vector(op.bonus)
                state = self._state[op.slot.group].layer(op.slot.layer)
                program.recurrence(
                    *inputs, *gates, op.key_size, op.value_size, op.slot.group, state, out
                )
            case ops.Branches():
                self._branches(program, op)
            case ops.OutputRows():
                program.output_rows(view(op.x), out)
            case ops.MeanRows():
                program.mean_rows(view(op.x), out)
            case ops.Exchange():
                assert self._ranks is not None, "a plan with exchanges needs peers"
                edges = None if op.edges is None else indices(op.edges)
                program.exchange(rows, self._ranks, view(op.x), edges, op.is_last, out)

    def _linear(self, program: _native.Program, op: ops.Linear) -> None:
        rows, function = _native.RowSet[op.out.rows], _native.Activation[op.function]
        x, out = self.view(op.x), self.view(op.out)
        for part in self._weights.parts(op.weight):
            own = part.rows
            bias = None if op.bias is None else self._weights.vector(op.bias)[own]
            residual = None if op.residual is None else self.view(op.residual)[:, own]
            program.linear(
                rows, x, part.matrix, part.order, bias, function, op.gated, residual, out[:, own]
            )

    def _attention(self, program: _native.Program, op: ops.Attention) -> None:
        style, slot = op.style, op.slot
        pages = None if slot is None else self._state[slot.group]
        rule = _native.AttentionRule(
            head_size=style.head_size,
            kv_heads=op.kv_heads,
            scale=style.scale,
            reach=_native.Reach[style.reach],
            window=style.window or 0,
            sinks=style.sinks,
            softcap=style.softcap or 0,
            state_group=_NO_SLOT if slot is None else slot.group,
            cache_format=_native.CacheFormat.f16 if pages is None else pages.format,
        )
        biases = None
        if (by_distance := style.distance_bias) is not None:
            heads = op.out.width // style.head_size
            table = self._weights.vector(by_distance.weight).reshape(-1, heads)
            biases = table[list(by_distance.buckets)].T.ravel()
        cache = None if slot is None else self._state[slot.group].layer(slot.layer)
        queries, keys, values = map(self._optional, (op.queries, op.keys, op.values))
        slopes = np.array(style.slopes, np.float32)
        program.attention(rule, queries, keys, values, slopes, biases, cache, self.view(op.out))

    def _taps(self, op: ops.Convolve) -> F32:
        """As [tap, column]."""
        if op.weight is None:
            return np.repeat(np.array([1, 0], np.float32), op.x.width)
        return self._weights.vector(op.weight).reshape(-1, op.taps).T.flatten()

    def _branches(self, program: _native.Program, op: ops.Branches) -> None:
        def lowered(branch: Program) -> _native.Program:
            buffers = _branch_buffers(branch)
            inner = Lowering(self._device, self._weights, (), buffers, self._arrays)
            return inner.lower(branch.ops)

        program.branches(
            _native.RowSet[op.out.rows],
            self.view(op.x),
            self._optional(op.base),
            self._optional(op.scores),
            op.chosen,
            op.normalizes,
            [None if branch is None else lowered(branch) for branch in op.programs],
            self._arrays[Buffer(-1, "tokens", op.x.width)],
            self._arrays[Buffer(-2, "tokens", op.out.width)],
            self.view(op.out),
        )
