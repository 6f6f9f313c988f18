"""Keeps a server's resident memory near what it uses. Only glibc needs telling."""

import contextlib
import ctypes
import gc
import os
import sys

import psutil

_M_ARENA_MAX = -8
_MOST_ARENAS = 2


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def limit_arenas() -> None:
    """Limit malloc's arenas before threads start. Each would get one, which never shrinks."""
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _MOST_ARENAS)


def collect_garbage(only_young: bool = False) -> None:
    """Give what was freed back to the system. It holds the GIL only for what is not frozen."""
    if gc.isenabled():  # It is off while a CUDA graph is captured, when none may be destroyed.
        gc.collect(1 if only_young else 2)
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def settle_memory() -> None:
    """Collect all garbage, and spare the rest from later collections.

    This holds the GIL for a tenth of a second or more, so it is for times when nothing streams.
    """
    gc.unfreeze()
    collect_garbage()
    gc.freeze()
