from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_F32 = NDArray[np.float32]
_I32 = NDArray[np.int32]
_Bytes = NDArray[np.uint8]

def supported_instruction_sets() -> list[str]: ...
def allocate(size: int) -> _Bytes: ...

class Device:
    @property
    def parallel_regions(self) -> int: ...
    @property
    def steal_attempts(self) -> int: ...
    @property
    def scratch_bytes(self) -> int: ...
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def pin(self, worker: int, cpus: Sequence[int]) -> bool: ...
    def read_memory(self, data: _Bytes) -> int: ...
    def search_scales(
        self,
        values: _F32,
        importance: _F32,
        targets: _F32,
        lowest: float,
        highest: float,
        scales: _F32,
    ) -> None: ...

class Sampler:
    @property
    def seconds(self) -> float: ...
    def __init__(self, device: Device) -> None: ...

class Sampling:
    def __init__(
        self,
        sampler: Sampler,
        logits: _F32,
        params: _Bytes,
        adjustments: _Bytes,
        masks: NDArray[np.uint32],
        out: _Bytes,
    ) -> None: ...
    def run(self) -> None: ...

class PeerLost(RuntimeError): ...

class Communicator:
    def abort(self) -> None: ...

class SharedMemoryCommunicator(Communicator):
    def __init__(self, rank: int, size: int, timeout_seconds: float, memory: _Bytes) -> None: ...
    @staticmethod
    def bytes_for(size: int) -> int: ...

class SocketCommunicator(Communicator):
    def __init__(self, rank: int, timeout_seconds: float, sockets: Sequence[int]) -> None: ...

class Program:
    def run(
        self,
        tokens: _I32,
        positions: _I32,
        row_starts: _I32,
        past_lens: _I32,
        block_tables: Sequence[_I32],
        out_rows: _I32,
        copies: _I32,
        features: _F32 | None,
        token_types: _I32 | None,
        adapters: _I32 | None,
        source_lens: _I32 | None,
        extra_pages: _I32 | None,
        state_reads: _I32 | None,
        state_writes: _I32 | None,
        first: int,
        seconds: float,
        then: Sampling | None,
    ) -> int: ...
    def value(self, name: str) -> NDArray[Any]: ...
    def buffer(self, index: int) -> NDArray[Any]: ...
    def seconds(self) -> list[float]: ...

class BitShuffle:
    def __init__(
        self, stored_bytes: int, lines: NDArray[np.uint32], terms: NDArray[np.uint32]
    ) -> None: ...
    @property
    def stored_bytes(self) -> int: ...
    @property
    def tile_bytes(self) -> int: ...
    def pack(self, stored: _Bytes, out: _Bytes) -> bool: ...

class MappedFile:
    def __init__(self, mapping: _Bytes, handle: int, name: str) -> None: ...

class ExpertPager:
    def __init__(
        self,
        file: MappedFile,
        ranges: NDArray[np.uint64],
        most_bytes: int,
        most_cached_bytes: int,
        verify: Callable[[int], None],
    ) -> None: ...
    @property
    def resident_bytes(self) -> int: ...
    @property
    def fetched_bytes(self) -> int: ...

class Executable:
    def __init__(
        self,
        device: Device,
        lowered: bytes,
        blocks: Sequence[_Bytes],
        communicator: Communicator | None,
        file: MappedFile | None = None,
        pager: ExpertPager | None = None,
    ) -> None: ...
    def program(self, name: str) -> Program: ...
    def state_memory(self, group: int) -> _Bytes: ...
    def export_page(self, group: int, page: int) -> bytes: ...
    def import_page(self, group: int, page: int, data: _Bytes) -> None: ...

class SuffixRing:
    def __init__(self, owners: NDArray[np.int64], links: NDArray[np.int32]) -> None: ...
    def add(self, owner: int, last_serial: int, text: Sequence[int], first: int, /) -> int: ...
    def search(self, owner: int, suffix: Sequence[int], /) -> list[tuple[int, int, int]]: ...
    def search_after(
        self, owner: int, entry: int, reach: int, suffix: Sequence[int], /
    ) -> list[tuple[int, int, int]]: ...
    def following(self, ends: Sequence[tuple[int, int]], /) -> list[tuple[int, int, int]]: ...
