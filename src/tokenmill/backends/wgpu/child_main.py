"""The process that holds a WebGPU device. Its standard input is the link to `isolation`."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from tokenmill.backends.wgpu.backend import WgpuBackend
from tokenmill.contracts.backend import WeightPart
from tokenmill.contracts.errors import EngineDeadError, TokenmillError
from tokenmill.ir.arrays import F32
from tokenmill.quant.formats import Matrix
from tokenmill.system.out_of_memory import is_out_of_memory, out_of_memory_message


class _ParentsWeights:
    description = "the parent's weights"

    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def digest(self) -> None:
        return None

    def vector(self, name: str) -> F32:
        values: F32 = self._ask(("vector", name, 0))
        return values

    def parts(self, name: str) -> Sequence[WeightPart]:
        return [
            WeightPart(rows, format, partial(self._slabs, name, index), order)
            for index, (rows, format, order) in enumerate(self._ask(("parts", name, 0)))
        ]

    def _slabs(self, name: str, index: int) -> Iterator[Matrix]:
        slab = self._ask(("slabs", name, index))
        while slab is not None:
            yield slab
            slab = self._ask("the next")

    def _ask(self, request: object) -> Any:
        self._parent.send(request)
        return self._parent.recv()


def serve(parent: Connection) -> None:
    """Any failure ends it, since the device is then in doubt."""
    try:
        kind, index, plan, capacity = parent.recv()
        executor = WgpuBackend(kind, index).load(plan, _ParentsWeights(parent), capacity)
        parent.send(None)
        while True:
            method, *arguments = parent.recv()
            result = getattr(executor, method)(*arguments)
            parent.send(bytes(result) if isinstance(result, memoryview) else result)
    except TokenmillError as error:
        parent.send(error)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        parent.send(EngineDeadError(out_of_memory_message()))


def _end_with_parent() -> None:
    """The main thread may hang in a driver, and never see that the link has closed."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has ended.
        serve(Connection(0))
