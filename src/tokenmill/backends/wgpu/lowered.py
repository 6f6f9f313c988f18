"""A model for WebGPU as plain data, which Python's executor and the browser's both run.

An executor creates the buffers, and fills those that have content. For a batch it uploads the
words of `batch_words.py` and any inputs. It then runs each stage over all the rows, in slices.
Web packages store this form, so the browser's executor must go on reading every `VERSION` of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.ir.ops import RowSet
from tokenmill.ir.state import StateKind

VERSION = 1
LARGEST_DEFAULT_BUFFER = 128 << 20
"""Every WebGPU device can bind a buffer of this size."""

Content = Callable[[], Iterator[NDArray[Any]]]


@dataclass(frozen=True)
class Shader:
    """Its bind group 0 has a dispatch's numbers and then its buffers. Group 1 has the batch."""

    code: str
    writes: tuple[bool, ...]
    """For each buffer, whether it is writable."""


@dataclass(frozen=True)
class Buffer:
    size: int
    has_content: bool = False
    """If not, it starts as zeros."""


@dataclass(frozen=True)
class Dispatch:
    """It launches groups[0] x ceil(rows / rows_per_group) x groups[1] workgroups for a slice."""

    shader: int
    buffers: tuple[int, ...]
    numbers: tuple[int, ...]
    """The 32-bit words of its uniform buffer, 64 at most."""
    rows: RowSet
    groups: tuple[int, int]
    rows_per_group: int
    needs: str | None
    """It runs only if the slice has this: "one row", "several rows", "features" or "adapter N"."""
    work: float
    """The estimated multiplications for `rows_per_group` rows, and for each place if it has any."""
    most_places: int
    """The most places of its sequence that a row visits, or 0 if it visits none."""


@dataclass(frozen=True)
class Output:
    """Columns of a buffer of floats, which hold a slice's rows after its last stage."""

    buffer: int
    rows: RowSet
    start: int
    width: int
    stride: int
    is_whole: bool
    """Whether the buffer begins with the batch's first row, and not with the slice's."""


@dataclass(frozen=True)
class LoweredProgram:
    stages: Sequence[Sequence[Dispatch]]
    """A stage ends where a row needs later rows, as in an encoder's attention."""
    most_rows: Mapping[str, int]
    """Of a batch, for each `RowSet`."""
    slice_rows: int
    """The most rows of one slice."""
    inputs: Mapping[str, int]
    """The buffer of each named input."""
    features: int | None
    """The buffer with a row of features for each token."""
    outputs: Mapping[str, Output]
    carried: Sequence[tuple[int, int]]
    """The buffers that must last from one slice to the next, each with the bytes of a row."""


@dataclass(frozen=True)
class LayerPages:
    buffer: int
    page_bytes: int


@dataclass(frozen=True)
class GroupPages:
    kind: StateKind
    layers: Sequence[LayerPages]


@dataclass(frozen=True)
class LoweredModel:
    shaders: Sequence[Shader]
    buffers: Sequence[Buffer]
    state: Sequence[GroupPages]
    programs: Mapping[str, LoweredProgram]
    readers: Sequence[Content]
    """Together they give the buffers that have content, in order."""

    def contents(self) -> Iterator[NDArray[np.uint8]]:
        """The bytes of the buffers that have content, end to end. No chunk spans two buffers."""
        for read in self.readers:
            for array in read():
                yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def as_json(self) -> dict[str, Any]:
        """Everything but the contents."""
        return {
            "version": VERSION,
            "shaders": [asdict(shader) for shader in self.shaders],
            "buffers": [asdict(buffer) for buffer in self.buffers],
            "state": [asdict(group) for group in self.state],
            "programs": {name: asdict(program) for name, program in self.programs.items()},
        }
