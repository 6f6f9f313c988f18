"""The buffers of a lowered model: its weights, and room for its state and its values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.gpu_layout import Coding, Layout
from tokenmill.backends.wgpu.lowered import Buffer, Content
from tokenmill.backends.wgpu.shaders import choice
from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.ir.arrays import F32
from tokenmill.ir.weights import WeightSpecs
from tokenmill.quant.formats import in_input_order

# It bounds the work that one row gives a dispatch, which cannot be interrupted.
LARGEST_PIECE = 32 << 20
_WGSL_TYPES = {"float32": "f32", "int32": "i32", "uint32": "u32"}


class Array(NamedTuple):
    """A buffer that a kernel reads as a matrix."""

    buffer: int
    type: str
    width: int


@dataclass(frozen=True)
class Piece:
    """Rows of a matrix, or the same rows of consecutive members of a stack, in one buffer."""

    layout: Layout
    members: range
    rows: range
    matrix: Array
    order: Array | None
    """For each member, the input that each column multiplies."""

    def constants(self) -> dict[str, int | bool]:
        """What weights.wgsl needs to decode the piece, as do the two methods below."""
        levels = np.frombuffer(self.layout.levels or bytes(16), np.uint32)
        return {
            **choice("CODING", get_args(Coding), self.layout.coding),
            "HAS_SCALES": bool(self.layout.group),
            "HALF_SCALES": self.layout.scale_type == "f16",
            "HAS_OFFSETS": self.layout.has_offsets,
            "HAS_LEVELS": bool(self.layout.levels),
            **{f"LEVELS_{index}": int(word) for index, word in enumerate(levels)},
        }

    def numbers(self) -> dict[str, int | float]:
        layout = self.layout
        return {
            "first": self.rows.start,
            "outputs": len(self.rows),
            "columns": layout.columns,
            "row_words": layout.row_bytes // 4,
            "code_words": layout.code_bytes // 4,
            "group": layout.group or 1,
            "groups": layout.groups,
            "middle": float(layout.middle),
        }

    def operands(self) -> dict[str, Array | None]:
        return {"matrix": self.matrix, "order": self.order}


class Storage:
    """It reads only the weights' formats. Their values are read when `readers` are called."""

    def __init__(self, specs: WeightSpecs, source: WeightSource, largest_buffer: int) -> None:
        self.specs, self.largest_buffer = specs, largest_buffer
        self.buffers: list[Buffer] = []
        self.readers: list[Content] = []
        self._source = source
        self._arrays: dict[object, Array] = {}
        self._pieces: dict[str, list[Piece]] = {}

    def zeros(self, size: int) -> int:
        self.buffers.append(Buffer(max(4, size)))
        return len(self.buffers) - 1

    def constant(self, values: NDArray[Any]) -> Array:
        key = values.dtype.name, values.shape, values.tobytes()
        if key not in self._arrays:
            type = _WGSL_TYPES[values.dtype.name]
            self._arrays[key] = Array(self._filled(values.nbytes), type, values.shape[-1])
            self.readers.append(lambda: iter([values]))
        return self._arrays[key]

    def floats(self, name: str | None) -> Array | None:
        """A vector, a stack of vectors or a small matrix, in 32-bit floats."""
        if name is None:
            return None
        if name not in self._arrays:
            spec = self.specs[name]
            size = 4 * spec.rows * (spec.columns or 1) * (spec.members or 1)
            self._arrays[name] = Array(self._filled(size), "f32", spec.columns or spec.rows)
            self.readers.append(partial(self._floats, name))
        return self._arrays[name]

    def gathered(self, name: str, width: int, rows: Sequence[int]) -> Array:
        """These rows of a vector that stands for a matrix of `width` columns."""
        key = name, tuple(rows)
        if key not in self._arrays:
            self._arrays[key] = Array(self._filled(4 * width * len(rows)), "f32", width)
            self.readers.append(
                lambda: (values.reshape(-1, width)[list(rows)] for values in self._floats(name))
            )
        return self._arrays[key]

    def pieces(self, name: str) -> Sequence[Piece]:
        """A matrix or a stack. Members share buffers while their parts have the same layouts."""
        if name in self._pieces:
            return self._pieces[name]
        columns = self.specs[name].columns or 0
        members = [self._source.parts(member) for member in self._member_names(name)]

        def structure(member: int) -> list[tuple[int, Layout, bool]]:
            return [
                (p.rows, Layout.of(p.format, columns), p.order is None) for p in members[member]
            ]

        pieces = self._pieces[name] = []
        for parts, run in groupby(range(len(members)), structure):
            alike, top = list(run), 0
            for index, (rows, layout, _) in enumerate(parts):
                most = 1
                if (size := rows * layout.row_bytes) <= LARGEST_PIECE:
                    most = self.largest_buffer // size
                for chunk in _split(range(alike[0], alike[-1] + 1), most):
                    own = [members[member][index] for member in chunk]
                    pieces += self._pieces_of(own, layout, chunk, range(top, top + rows))
                top += rows
        return pieces

    def _pieces_of(
        self, parts: Sequence[WeightPart], layout: Layout, members: range, rows: range
    ) -> list[Piece]:
        """Either the members are whole in one piece, or there is only one member."""
        orders = [part.order for part in parts if part.order is not None]
        order = self.constant(np.array(orders, np.int32)) if orders else None
        pieces = []
        for own in _split(rows, max(1, LARGEST_PIECE // layout.row_bytes)):
            buffer = self._filled(len(members) * len(own) * layout.row_bytes)
            pieces.append(Piece(layout, members, own, Array(buffer, "u32", 0), order))
        self.readers.append(partial(_packed_rows, parts, layout, len(pieces[0].rows)))
        return pieces

    def _filled(self, size: int) -> int:
        self.buffers.append(Buffer(size, has_content=True))
        return len(self.buffers) - 1

    def _member_names(self, name: str) -> list[str]:
        spec = self.specs[name]
        return [spec.member(n)[0] for n in range(spec.members)] if spec.members else [name]

    def _floats(self, name: str) -> Iterator[F32]:
        for member in self._member_names(name):
            if self.specs[name].columns is None:
                yield self._source.vector(member).astype(np.float32, copy=False)
                continue
            for part in self._source.parts(member):
                yield from (in_input_order(slab.dequantize(), part.order) for slab in part.slabs())


def _split(whole: range, most: int) -> list[range]:
    return [whole[start : start + most] for start in range(0, len(whole), most)]


def _packed_rows(
    parts: Sequence[WeightPart], layout: Layout, piece_rows: int
) -> Iterator[NDArray[np.uint8]]:
    """A row's codes, scales and offsets lie together, since a kernel may bind only 8 buffers."""
    done = 0
    for slab in (slab for part in parts for slab in part.slabs()):
        rows = np.hstack([array.view(np.uint8) for array in layout.pack(slab).values()])
        yield from np.split(rows, range(piece_rows - done % piece_rows, len(rows), piece_rows))
        done += len(rows)
