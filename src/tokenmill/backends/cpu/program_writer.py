"""Writes the tables of a lowered model. native/runtime/executable.h lists their records."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from tokenmill.backends.cpu.packing import format_fields
from tokenmill.backends.cpu.records import FieldValue, record, seal
from tokenmill.backends.cpu.state import fastest_cache_format, packaged_cache_format, state_fields
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.ir.arrays import I32
from tokenmill.ir.ops import Op, Program, Value
from tokenmill.ir.ops.input import inputs_of
from tokenmill.ir.passes import assign_buffers
from tokenmill.ir.state import StateGroup
from tokenmill.quant.formats import Format

ABSENT = -1
"""Stands in a list of indices for an entry that is not there."""


class ProgramWriter:
    """A weight enters its table when an instruction first asks for its index."""

    def __init__(self, layouts: Sequence[WeightLayout]) -> None:
        """`layouts` describe the blocks of weights with which the runtime will load the model."""
        self._layouts = layouts
        self.records: list[bytes] = []
        self._table_sizes: Counter[str] = Counter()
        self._indices: dict[tuple[str, Hashable], int] = {}
        self.buffer_of: dict[int, int] = {}
        """For the current program: the buffer of each `Value.source`."""
        self.temporary_cache_format = "f16"
        """For the current program: how attention without a KV cache holds its keys and values."""

    def finish(self) -> bytes:
        return seal(self.records)

    def add_state(self, group: StateGroup, pages: int) -> None:
        self._add("state", state_fields(group, pages))

    def add_packaged_state(self, group: StateGroup, format: str) -> None:
        """The runtime that opens a package sizes the group and lays it out."""
        fields = {"window": group.window or 0, "sinks": group.sinks}
        self._add("state", {"recurrent": group.kind == "recurrent", "format": format, **fields})

    def begin_program(
        self, name: str, program: Program, tokens: int | None = None, outputs: int | None = None
    ) -> None:
        """Declares a program with its buffers, for batches of up to so many rows.

        A package states no rows, and nothing that depends on this machine's processor.
        """
        self._add("program", {"name": name, "tokens": tokens, "outputs": outputs})
        formats = (
            placed.part.format
            for weight in program.weight_names()
            for placed in self._block_of(weight)[1].matrices.get(weight, ())
        )
        choose = packaged_cache_format if tokens is None else fastest_cache_format
        self.temporary_cache_format = choose(any(own.is_integer for own in formats))
        assigned = assign_buffers(program)
        indices = {buffer: index for index, buffer in enumerate(dict.fromkeys(assigned.values()))}
        self.buffer_of = {source: indices[buffer] for source, buffer in assigned.items()}
        for buffer in indices:
            self._add("buffer", {"type": buffer.dtype, "rows": buffer.rows, "width": buffer.width})
        for role, values in (("input", inputs_of(program)), ("output", program.outputs)):
            for key, value in values.items():
                self._add("value", {"name": f"{role}.{key}", "value": self._encode(value)})

    def instruction(self, name: str, op: Op, /, **fields: FieldValue | Value) -> None:
        """Adds an instruction with these fields, and with `op`'s inputs, result and state."""
        given = {"op": name, "rows": op.out.rows, "out": op.out, **op.named_inputs(), **fields}
        if op.slot is not None:
            given |= {"state": op.slot.group, "layer": op.slot.layer}
        self._add("instruction", {key: self._encode(value) for key, value in given.items()})

    def vector(self, name: str | None) -> int | None:
        if name is None:
            return None
        if ("vector", name) not in self._indices:
            block, layout = self._block_of(name)
            place = layout.vectors[name]
            size = (place.stop - place.start) // 4
            self._add("vector", {"block": block, "offset": place.start, "size": size}, name)
        return self._indices["vector", name]

    def stack(self, name: str) -> int:
        """The index of a stack of matrices, or of a plain matrix, which is a stack of one."""
        if ("stack", name) not in self._indices:
            block, layout = self._block_of(name)
            members = [layout.matrices[member] for member in layout.stacks.get(name, [name])]
            placed = [part for member in members for part in member]
            fields: dict[str, FieldValue] = {
                "block": block,
                "rows": sum(own.part.rows for own in members[0]),
                "columns": placed[0].columns,
                "part_rows": [own.part.rows for own in placed],
                "part_formats": [self._format(own.part.format) for own in placed],
                "part_orders": [self._order(own.part.order) for own in placed],
                "part_offsets": [own.place.start for own in placed],
            }
            self._add("stack", fields, name)
        return self._indices["stack", name]

    def _format(self, format: Format) -> int:
        known = self._indices.get(("format", format))
        return self._add("format", format_fields(format), format) if known is None else known

    def _order(self, order: I32 | None) -> int:
        return ABSENT if order is None else self._add("order", {"inputs": order})

    def _block_of(self, name: str) -> tuple[int, WeightLayout]:
        return next((block, own) for block, own in enumerate(self._layouts) if name in own)

    def _encode(self, value: FieldValue | Value) -> FieldValue:
        if isinstance(value, Value):
            return [self.buffer_of[value.source], value.start, value.width]
        return value

    def _add(self, kind: str, fields: Mapping[str, FieldValue], key: Hashable = None) -> int:
        """Returns the record's index in the table of its kind, and remembers it under `key`."""
        index = self._indices[kind, key] = self._table_sizes[kind]
        self._table_sizes[kind] += 1
        self.records.append(record(kind, fields))
        return index
