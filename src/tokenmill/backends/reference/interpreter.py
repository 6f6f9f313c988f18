"""Runs a program on one batch, operation by operation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tokenmill.backends.reference import arithmetic
from tokenmill.contracts.batch import F32, PAGE_TOKENS, Batch, pages_for
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program, Slot, Value
from tokenmill.ir.state import StateGroup


@dataclass
class Interpreter:
    weights: Mapping[str, F32]
    groups: Sequence[StateGroup]
    state: Sequence[Sequence[F32]]
    batch: Batch
    results: dict[int, F32] = field(default_factory=dict)

    def run(self, program: Program) -> F32:
        for op in program.ops:
            self.results[op.out.source] = np.asarray(self._run(op), np.float32)
        return self.read(program.result)

    def read(self, value: Value) -> F32:
        return self.results[value.source][:, value.start : value.start + value.width]

    def _weight(self, name: str | None) -> F32 | None:
        return None if name is None else self.weights[name]

    def _sequences(self) -> Iterator[tuple[int, slice]]:
        for sequence in range(len(self.batch.past_lens)):
            yield sequence, slice(*self.batch.row_starts[sequence : sequence + 2])

    def _run(self, op: Op) -> arithmetic.Floats:
        read, batch = self.read, self.batch
        match op:
            case ops.Input():
                return read(op.out)
            case ops.Embed():
                return self._embed(op)
            case ops.Constant():
                rows = batch.tokens if op.out.rows == "tokens" else batch.out_rows
                return np.tile(self.weights[op.weight], (len(rows), 1))
            case ops.Linear():
                out = read(op.x) @ self.weights[op.weight].T
                if op.bias is not None:
                    out += self.weights[op.bias]
                out = (arithmetic.gate if op.gated else arithmetic.activate)(op.function, out)
                return out if op.residual is None else out + read(op.residual)
            case ops.Activate():
                return (
                    arithmetic.activate(op.function, read(op.x) * np.float32(op.before)) * op.after
                )
            case ops.Gate():
                return arithmetic.gate(op.function, read(op.x))
            case ops.Combine():
                return np.asarray(arithmetic.COMBINATIONS[op.how](read(op.a), read(op.b)))
            case ops.Norm():
                return arithmetic.norm(
                    op, read(op.x), self._weight(op.weight), self._weight(op.bias)
                )
            case ops.Rotation():
                return arithmetic.rotation(batch.positions, op.frequencies, op.scale)
            case ops.Rope():
                return arithmetic.rope(op, read(op.x), read(op.rotation))
            case ops.Attention():
                return np.vstack([self._attention(op, *own) for own in self._sequences()])
            case ops.Convolve():
                return np.vstack([self._convolve(op, *own) for own in self._sequences()])
            case ops.Recurrence():
                return np.vstack([self._recurrence(op, *own) for own in self._sequences()])
            case ops.Branches():
                return self._branches(op)
            case ops.OutputRows():
                span = np.arange(op.out.width // op.x.width)
                taken = read(op.x).take(batch.out_rows[:, None] + span, axis=0)
                return taken.reshape(-1, op.out.width)
            case ops.MeanRows():
                spans = zip(batch.out_rows, batch.row_starts[1:], strict=True)
                return np.array([read(op.x)[first:end].mean(axis=0) for first, end in spans])
            case ops.Exchange():
                raise NotImplementedError("the reference runs whole models")

    def _embed(self, op: ops.Embed) -> F32:
        given = getattr(self.batch, op.index)
        places = np.zeros_like(self.batch.tokens) if given is None else given
        out = np.empty((len(places), op.out.width), np.float32)
        if op.table is not None:
            out[places >= 0] = self.weights[op.table][places[places >= 0] + op.offset]
        if self.batch.features is not None and (places < 0).any():
            out[places < 0] = self.batch.features[-1 - places[places < 0]]
        return out

    def _attention(self, op: ops.Attention, sequence: int, rows: slice) -> F32:
        batch, style = self.batch, op.style
        past = int(batch.past_lens[sequence])
        length = past + rows.stop - rows.start
        if op.slot is None:
            pages = np.arange(pages_for(length))
            cache = np.empty((len(pages), PAGE_TOKENS, 2, op.kv_heads, style.head_size), np.float32)
        else:
            pages = batch.page_tables[op.slot.group][sequence]
            cache = self.state[op.slot.group][op.slot.layer]

        def at(places: arithmetic.Floats) -> tuple[arithmetic.Floats, arithmetic.Floats]:
            return pages[places // PAGE_TOKENS], places % PAGE_TOKENS

        if op.keys is not None and op.values is not None:
            news = np.stack([self.read(op.keys)[rows], self.read(op.values)[rows]], axis=1)
            format = "f16" if op.slot is None else self.groups[op.slot.group].format
            stored = arithmetic.as_cached(news.reshape(-1, *cache.shape[2:]), format)
            cache[at(np.arange(past, length))] = stored
            if op.slot is not None and batch.extra_pages is not None:
                extra = batch.extra_pages[op.slot.group, rows]
                own, _ = np.nonzero(extra >= 0)
                cache[extra[extra >= 0], (past + own) % PAGE_TOKENS] = stored[own]
        out = np.zeros((length - past, op.out.width), np.float32)
        source = 0 if batch.source_lens is None else int(batch.source_lens[sequence])
        table = self._weight(style.distance_bias.weight if style.distance_bias else None)
        for row, query in enumerate(() if op.queries is None else self.read(op.queries)[rows]):
            places = arithmetic.visible_places(style, past + row, source, length)
            seen, heads = cache[at(places)], query.reshape(-1, style.head_size)
            out[row] = arithmetic.attend(
                style, heads, seen[:, 0], seen[:, 1], places - past - row, table
            )
        return out

    def _own_state(self, slot: Slot, sequence: int) -> F32:
        page = self.batch.page_tables[slot.group][sequence, 0]
        state: F32 = self.state[slot.group][slot.layer][page]
        if self.batch.past_lens[sequence] == 0:
            state[:] = 0
        return state

    def _convolve(self, op: ops.Convolve, sequence: int, rows: slice) -> arithmetic.Floats:
        earlier = self._own_state(op.slot, sequence)
        x = np.vstack([earlier, self.read(op.x)[rows]])
        earlier[:] = x[-len(earlier) :]
        if op.weight is None:
            return x[:-1]
        windows = np.lib.stride_tricks.sliding_window_view(x, op.taps, axis=0)
        return np.asarray((windows * self.weights[op.weight].reshape(-1, op.taps)).sum(axis=2))

    def _recurrence(self, op: ops.Recurrence, sequence: int, rows: slice) -> arithmetic.Floats:
        state, out = self._own_state(op.slot, sequence), []
        for row in range(rows.start, rows.stop):
            inputs = [self.read(value)[row] for value in (op.queries, op.keys, op.values, op.decay)]
            gate = (
                self.weights[str(op.bonus)] if op.strength is None else self.read(op.strength)[row]
            )
            out.append(arithmetic.recur(op, state, inputs, gate))
        return np.array(out)

    def _branches(self, op: ops.Branches) -> F32:
        x, batch = self.read(op.x), self.batch
        shares = np.zeros((len(x), len(op.programs)), np.float32)
        if op.scores is not None:
            shares = arithmetic.softmax(self.read(op.scores))
            others = np.argsort(-shares, axis=1, kind="stable")[:, op.chosen :]
            np.put_along_axis(shares, others, 0, axis=1)
            if op.normalizes:
                shares /= shares.sum(axis=1, keepdims=True)
        elif batch.adapters is not None:
            adapters = batch.adapters if op.x.rows == "tokens" else batch.adapters[batch.out_rows]
            shares[:] = adapters[:, None] == np.arange(len(op.programs))
        out = np.zeros((len(x), op.out.width), np.float32)
        if op.base is not None:
            out[:] = self.read(op.base)
        for program, share in zip(op.programs, shares.T, strict=True):
            if program is not None and (taken := share != 0).any():
                inner = replace(self, results={program.ops[0].out.source: x[taken]})
                out[taken] += share[taken, None] * inner.run(program)
        return out
