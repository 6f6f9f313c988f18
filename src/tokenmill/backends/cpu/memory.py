"""Large blocks of memory that cost nothing until they are touched."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes, on huge pages where the system gives them: weights stream faster from those."""
    block = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        with contextlib.suppress(OSError):  # The kernel was built without them.
            block.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(block, np.uint8)
    start = -data.ctypes.data % _HUGE_PAGE
    return data[start : start + size]
