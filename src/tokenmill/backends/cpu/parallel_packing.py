"""Packs matrices slab by slab on several threads, and hands the slabs on in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from tokenmill.backends.cpu.bit_shuffle import pack_stored
from tokenmill.backends.cpu.packing import PANEL_ROWS, pack
from tokenmill.contracts.backend import WeightPart
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import stack

Job = Callable[[], Bytes]

# A slab that is decoded or quantized takes about 20 MB on its way.
_DECODED_SLAB_VALUES = 1 << 19
_STORED_SLAB_BYTES = 1 << 20
# One thread writes all slabs, so more threads than these would only hold more memory.
_MOST_THREADS = 16
_JOBS_A_THREAD = 3


def jobs_of(part: WeightPart, columns: int) -> Iterator[Job]:
    """Their results join into the packed part."""
    if part.section is None:  # Such a source is read by the calling thread.
        yield from (partial(pack, slab) for slab in part.slabs())
        return
    rows = _DECODED_SLAB_VALUES // columns
    if part.encoded is not None:
        encoding = part.encoded.encoding
        rows = _STORED_SLAB_BYTES // (columns // encoding.block_columns * encoding.block_bytes)
    rows = max(1, rows // PANEL_ROWS) * PANEL_ROWS
    for start in range(0, part.rows, rows):
        yield partial(_pack_rows, part, start, min(part.rows, start + rows))


def _pack_rows(part: WeightPart, start: int, stop: int) -> Bytes:
    if part.encoded is not None:
        packed = pack_stored(part.encoded.encoding, part.encoded.read_bytes(start, stop))
        if packed is not None:  # Otherwise the loader names the damaged tensor below.
            return packed
    assert part.section is not None
    return pack(stack(list(part.section(start, stop))))


def run_in_order(jobs: Iterable[Job], threads: int) -> Iterator[Bytes]:
    if threads == 1:
        yield from (job() for job in jobs)
        return
    threads = min(threads, _MOST_THREADS)
    started: deque[Future[Bytes]] = deque()
    pool = ThreadPoolExecutor(threads, "tokenmill-packing")
    try:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > _JOBS_A_THREAD * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
