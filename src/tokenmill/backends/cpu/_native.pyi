import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_F32 = NDArray[np.float32]
_I32 = NDArray[np.int32]
_Bytes = NDArray[np.uint8]

def supported_instruction_sets() -> list[str]: ...

class WeightFormat(enum.Enum):
    f32 = ...
    f16 = ...
    bf16 = ...
    q8 = ...
    q4 = ...

class RowSet(enum.Enum):
    tokens = ...
    outputs = ...

class Device:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def read_memory(self, data: _Bytes) -> int: ...

class Matrix:
    def __init__(self, data: _Bytes, format: WeightFormat, rows: int, columns: int) -> None: ...

class Sampler:
    def __init__(self, device: Device) -> None: ...

class Sampling:
    def __init__(
        self,
        sampler: Sampler,
        logits: _F32,
        rules: _Bytes,
        adjustments: _Bytes,
        masks: NDArray[np.uint32],
        out: _Bytes,
    ) -> None: ...
    def run(self) -> None: ...

class Program:
    def __init__(self, device: Device) -> None: ...
    def embed(self, table: Matrix, out: _F32) -> None: ...
    def linear(
        self,
        rows: RowSet,
        input: _F32,
        matrix: Matrix,
        bias: _F32 | None,
        residual: _F32 | None,
        gated: bool,
        out: _F32,
    ) -> None: ...
    def add(self, rows: RowSet, a: _F32, b: _F32, out: _F32) -> None: ...
    def swiglu(self, rows: RowSet, input: _F32, out: _F32) -> None: ...
    def rms_norm(
        self, rows: RowSet, input: _F32, weight: _F32, epsilon: float, out: _F32
    ) -> None: ...
    def rotation(self, frequencies: Sequence[float], scale: float, out: _F32) -> None: ...
    def rope(self, input: _F32, rotation: _F32, out: _F32) -> None: ...
    def attention(
        self,
        queries: _F32,
        keys: _F32,
        values: _F32,
        head_size: int,
        scale: float,
        state_group: int,
        cache: NDArray[np.uint16],
        out: _F32,
    ) -> None: ...
    def output_rows(self, input: _F32, out: _F32) -> None: ...
    def run(
        self,
        tokens: _I32,
        positions: _I32,
        row_starts: _I32,
        past_lens: _I32,
        page_tables: Sequence[_I32],
        out_rows: _I32,
        then: Sampling | None,
    ) -> None: ...
    def seconds(self) -> list[float]: ...
