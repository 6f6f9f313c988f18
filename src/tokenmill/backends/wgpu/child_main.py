"""The process that holds a WebGPU device. `isolation` starts it and sends it calls."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tokenmill.backends.wgpu.backend import WgpuBackend
from tokenmill.contracts.backend import NativeExecutor, WeightPart
from tokenmill.contracts.errors import EngineDeadError, TokenmillError
from tokenmill.ir.arrays import F32
from tokenmill.quant.formats import Matrix
from tokenmill.system.out_of_memory import is_out_of_memory, out_of_memory_message
from tokenmill.system.processes import Link, link_to_parent


class _ParentsWeights:
    description = "the parent's weights"

    def __init__(self, parent: Link) -> None:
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


class _Calls:
    """The executor's methods, and three for its results that cannot be sent."""

    def __init__(self, executor: NativeExecutor) -> None:
        self._executor = executor
        self._kept: dict[int, Any] = {}

    def __getattr__(self, method: str) -> Any:
        return getattr(self._executor, method)

    def keep(self, number: int, wanted: Sequence[int], method: str, *arguments: object) -> None:
        self._kept = {other: self._kept[other] for other in wanted if other != number}
        self._kept[number] = getattr(self._executor, method)(*arguments)

    def advance(self, number: int) -> F32 | None:
        """Runs one slice of an `encode`, and gives its rows if that was the last."""
        try:
            next(self._kept[number])
        except StopIteration as finished:
            rows: F32 = finished.value
            return rows
        return None

    def call(self, number: int) -> None:
        self._kept[number]()


def serve(parent: Link) -> None:
    """Any failure ends it, since the device is then in doubt."""
    try:
        kind, index, plan, capacity = parent.recv()
        calls = _Calls(WgpuBackend(kind, index).load(plan, _ParentsWeights(parent), capacity))
        parent.send(None)
        while True:
            method, *arguments = parent.recv()
            result = getattr(calls, method)(*arguments)
            parent.send(bytes(result) if isinstance(result, memoryview) else result)
    except TokenmillError as error:
        parent.send(error)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        parent.send(EngineDeadError(out_of_memory_message()))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has ended.
        serve(link_to_parent())
