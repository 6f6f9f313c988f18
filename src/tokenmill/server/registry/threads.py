"""Long blocking work beside an event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Value = TypeVar("Value")


async def in_own_thread(work: Callable[[], Value]) -> Value:
    """Run `work` in a daemon thread. asyncio's few threads tokenize, and an exit waits for them."""
    future: Future[Value] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tokenmill-loader", daemon=True).start()
    return await asyncio.wrap_future(future)
