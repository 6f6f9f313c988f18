"""A matrix as pieces of rows, each within the device's limit on a buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from tokenmill.backends.gpu_layout import Coding, Layout
from tokenmill.backends.wgpu.gpu import Buffer, Gpu
from tokenmill.contracts.backend import WeightPart

# Also bounds the work of one dispatch, which cannot be interrupted.
LARGEST_PIECE = 32 << 20


@dataclass(frozen=True)
class Piece:
    layout: Layout
    first: int
    rows: int
    buffers: dict[str, Buffer]
    has_order: bool

    def constants(self) -> dict[str, int | bool]:
        """The constants that weights.wgsl needs to decode this piece."""
        codings = {name.upper(): number for number, name in enumerate(get_args(Coding))}
        levels = np.frombuffer(self.layout.levels or bytes(16), np.uint32)
        return codings | {
            "CODING": codings[self.layout.coding.upper()],
            "HAS_SCALES": bool(self.layout.group),
            "HALF_SCALES": self.layout.scale_type == "f16",
            "HAS_OFFSETS": self.layout.has_offsets,
            "HAS_ORDER": self.has_order,
            "HAS_LEVELS": bool(self.layout.levels),
            **{f"LEVELS_{index}": int(word) for index, word in enumerate(levels)},
        }

    def numbers(self) -> dict[str, int | float]:
        layout = self.layout
        return {
            "first": self.first,
            "outputs": self.rows,
            "columns": layout.columns,
            "words": layout.code_bytes // 4,
            "group": layout.group or 1,
            "groups": layout.groups,
            "middle": float(layout.middle),
        }

    def bindings(self) -> dict[str, tuple[str, Buffer]]:
        """The buffers of weights.wgsl. The codes stand in for any that the format lacks."""
        names = ("codes", "numbers", "order")
        return {name: ("u32", self.buffers.get(name, self.buffers["codes"])) for name in names}


def pieces_of(gpu: Gpu, parts: Sequence[WeightPart], columns: int) -> Iterator[Piece]:
    """A row's scales and then its offsets share a buffer, since a kernel may bind only eight."""
    first = 0
    for part in parts:
        layout = Layout.of(part.format, columns)
        most = max(1, min(LARGEST_PIECE, gpu.largest_buffer) // layout.row_bytes)
        shared = {} if part.order is None else {"order": gpu.upload(part.order)}
        sizes = {"codes": layout.code_bytes, "numbers": layout.row_bytes - layout.code_bytes}
        pieces = []
        for start in range(0, part.rows, most):
            rows = min(most, part.rows - start)
            own = {name: gpu.buffer(rows * size) for name, size in sizes.items() if size}
            pieces.append(Piece(layout, first + start, rows, own | shared, bool(shared)))
        for slab in part.slabs():
            codes, *numbers = (array.view(np.uint8) for array in layout.pack(slab).values())
            arrays = {"codes": codes} | ({"numbers": np.hstack(numbers)} if numbers else {})
            for piece in pieces:
                skipped = max(0, piece.first - first)
                rows_here = slice(skipped, max(0, piece.first + piece.rows - first))
                for name, array in arrays.items():
                    start = (first + skipped - piece.first) * sizes[name]
                    gpu.write(piece.buffers[name], array[rows_here], start)
            first += len(slab)
        gpu.wait()  # Frees the copies that wait to be sent.
        yield from pieces
