"""Linux's huge pages for mapped files. On other systems there are none, and nothing is done."""

import contextlib
import ctypes
import mmap
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from tokenmill.system import host

HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22  # Linux 5.14 has it. Where a read would raise SIGBUS, it fails.
_MADV_COLLAPSE = 25  # Linux 6.1 has it, and the mmap module lacks it.
# `madvise` holds the GIL while the kernel copies, and other models' streams wait for that.
_BYTES_A_COLLAPSE = 8 * HUGE_PAGE
# The processor's TLB and caches cover much of a smaller model.
SMALLEST_GAINING = 64 << 20


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    """For what is read from the disk from now on."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)


def collapse_into_huge_pages(mapping: mmap.mmap) -> None:
    """For what another program, such as a backup, has left in the page cache in small pages."""
    if sys.platform != "linux":
        return
    for start in range(0, len(mapping), _BYTES_A_COLLAPSE):
        with contextlib.suppress(OSError):
            mapping.madvise(_MADV_COLLAPSE, start, _BYTES_A_COLLAPSE)


@contextlib.contextmanager
def allocating_pages(file: IO[bytes], size: int) -> Iterator[None]:
    """While `size` bytes are written to a new file, a second thread gets their huge pages.

    Only one thread at a time can write to a file. In a virtual machine whose host has to supply
    the memory, getting a page takes ten times as long as filling it.
    """
    path = Path(file.name)
    is_worthwhile = size >= SMALLEST_GAINING and host.thread_budget().count > 1
    if not is_worthwhile or not exist_in_files(path.parent):
        yield
        return
    file.truncate(size)
    is_done = threading.Event()
    thread = threading.Thread(target=_read_holes, args=(path, file.fileno(), is_done))
    with contextlib.suppress(RuntimeError):  # Memory may be too short for a thread.
        thread.start()
    try:
        yield
    finally:
        is_done.set()
        if thread.is_alive():
            thread.join()


def _read_holes(path: Path, writer: int, is_done: threading.Event) -> None:
    """From the file's end until it meets the descriptor `writer`."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise  # Unlike the mmap module's, it frees the GIL.
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    with (
        contextlib.suppress(OSError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
    ):
        ask_for_huge_pages(mapping)
        mapping.madvise(mmap.MADV_RANDOM)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        for start in reversed(range(0, len(mapping) - HUGE_PAGE, HUGE_PAGE)):
            if is_done.is_set() or start <= os.lseek(writer, 0, os.SEEK_CUR):
                return
            if madvise(address + start, HUGE_PAGE, _MADV_POPULATE_READ) != 0:
                return


def exist_in_memory() -> bool:
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError):
        return b"[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_bytes()
    return False


def exist_in_files(folder: Path) -> bool:
    """It depends on the kernel and the file system, so a small file is tried."""
    if sys.platform != "linux":
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            # Zeros would be untouched memory, and a write that faults falls back to small pages.
            file.write(b"." * 2 * HUGE_PAGE)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
                ask_for_huge_pages(mapping)
                mapping.find(b"x")  # Reads every page.
                address = np.frombuffer(mapping, np.uint8).ctypes.data
                # It names each mapped file, in any encoding.
                own = Path("/proc/self/smaps").read_bytes().partition(b"%x-" % address)[2]
    except OSError:
        return False
    sizes = re.findall(rb"(?:File|Shmem)PmdMapped: +(\d+)", own)[:2]
    return any(map(int, sizes))
