"""Large blocks of memory that cost nothing until they are touched."""

import logging
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.native import _native
from tokenmill.system import host

logger = logging.getLogger(__name__)

CACHE_LINE = 64


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(size: int, nodes: Sequence[int] = ()) -> NDArray[np.uint8]:
    """Zeroed bytes, on huge pages where the system gives them, spread over these NUMA nodes."""
    data = _native.allocate(size)
    spread(data, nodes)
    return data


def spread(data: NDArray[np.uint8], nodes: Sequence[int]) -> None:
    """Interleaves untouched memory over NUMA nodes, or it would lie where it is first written."""
    if len(data) and nodes and not host.interleave(data.ctypes.data, len(data), nodes):
        _warn_of_refusal()


@cache
def _warn_of_refusal() -> None:
    logger.warning("The system does not let memory be spread over NUMA nodes. That costs speed.")
