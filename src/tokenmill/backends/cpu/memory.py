"""Large blocks of memory that cost nothing until they are touched."""

import ctypes
import logging
import platform
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.native import _native

logger = logging.getLogger(__name__)

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
# The C library has no wrapper for this system call.
_MBIND = {"x86_64": 237, "aarch64": 235}
_INTERLEAVE = 3


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(size: int, nodes: Sequence[int] = ()) -> NDArray[np.uint8]:
    """Zeroed bytes, on huge pages where the system gives them, spread over these NUMA nodes."""
    data = _native.allocate(size)
    spread(data, nodes)
    return data


def spread(data: NDArray[np.uint8], nodes: Sequence[int]) -> None:
    """Interleaves untouched memory over NUMA nodes, or it would lie where it is first written."""
    if len(data) and nodes and not _interleave(data, nodes):
        _warn_of_refusal()


@cache
def _warn_of_refusal() -> None:
    logger.warning("The system does not let memory be spread over NUMA nodes. That costs speed.")


def _interleave(data: NDArray[np.uint8], nodes: Sequence[int]) -> bool:
    if sys.platform != "linux" or (call := _MBIND.get(platform.machine())) is None:
        return False
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
    numbers = map(ctypes.c_ulong, (call, data.ctypes.data, len(data), _INTERLEAVE))
    failed = ctypes.CDLL(None).syscall(*numbers, mask, ctypes.c_ulong(64 * words + 1), 0)
    return not failed
