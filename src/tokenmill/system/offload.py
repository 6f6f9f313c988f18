"""Runs blocking work beside an event loop, so that small jobs never wait behind large ones."""

import asyncio
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# The least size of each class of large jobs, in bytes. A class has one thread, which bounds both
# the memory that its jobs take at once, and their share of the GIL.
_SIZE_CLASSES = (2**17, 2**19, 2**21)
# Up to this size, a job takes less time than handing it to a thread does.
_SMALL_BYTES = 2**14


@cache
def _thread_for(size_class: int, process: int) -> ThreadPoolExecutor:
    """A forked process lacks its parent's threads, so it gets its own."""
    return ThreadPoolExecutor(1, f"tokenmill-large-{size_class}")


async def offload(
    size: int, work: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """As `asyncio.to_thread`, for work that reads or writes about `size` bytes."""
    size_class = sum(size >= least for least in _SIZE_CLASSES)
    threads = _thread_for(size_class, os.getpid()) if size_class else None
    job = partial(contextvars.copy_context().run, work, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(threads, job)


async def offload_if_large(
    size: int, work: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """For work whose time depends on nothing but `size`."""
    if size <= _SMALL_BYTES:
        return work(*args, **kwargs)
    return await offload(size, work, *args, **kwargs)
