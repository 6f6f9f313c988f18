"""Runs a WebGPU executor in a child process, because wgpu aborts the one that loses its device.

The two talk over a connection that no other process can reach.
"""

import itertools
import subprocess
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.backends.wgpu.backend import WgpuBackend
from tokenmill.config.stall_timeout import stall_seconds
from tokenmill.contracts.backend import Capacity, NativeExecutor, Peers, WeightSource
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import EngineDeadError, ModelLoadError
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan
from tokenmill.system.processes import Link, start_linked


class IsolatedBackend(WgpuBackend):
    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: Peers | None = None
    ) -> NativeExecutor:
        executor = _IsolatedExecutor()
        try:
            without_processor = replace(plan, images=None)
            executor.load((self.kind, self.index, without_processor, capacity), weights)
        except BaseException as error:
            executor.end()
            if isinstance(error, EngineDeadError):
                raise ModelLoadError(f"{self.description} cannot load the model. {error}") from None
            raise
        return executor


@dataclass
class _Kept:
    """Stands for an object in the child."""

    number: int


class _IsolatedExecutor:
    def __init__(self) -> None:
        self._kept: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._stall_seconds = stall_seconds()
        self.process, self._connection = start_linked("tokenmill.backends.wgpu.child_main")
        self.end = weakref.finalize(self, _end, self.process, self._connection)

    def load(self, order: tuple[str, int, ModelPlan, Capacity], weights: WeightSource) -> None:
        """The child asks for each weight, and for None when it has all."""
        request = self._ask(order)
        while request is not None:
            what, name, index = request
            if what == "vector":
                request = self._ask(weights.vector(name))
            elif what == "parts":
                request = self._ask(
                    [(one.rows, one.format, one.order) for one in weights.parts(name)]
                )
            else:
                for slab in weights.parts(name)[index].slabs():
                    self._ask(slab)
                request = self._ask(None)

    def forward(self, batch: Batch) -> F32:
        logits: F32 = self._ask(("forward", batch))
        return logits

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        records: Records = self._ask(("step", batch, sampling))
        return records

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        run = self._keep("encode", program, batch, seconds)
        while (result := self._ask(("advance", run.number))) is None:
            yield
        rows: F32 = result
        return rows

    def interrupt(self, program: str, rows: int) -> Callable[[], None]:
        restore = self._keep("interrupt", program, rows)
        return lambda: self._ask(("call", restore.number))

    def tapped(self, batch: Batch) -> F32:
        taps: F32 = self._ask(("tapped", batch))
        return taps

    def export_page(self, group: int, page: int) -> memoryview:
        return memoryview(self._ask(("export_page", group, page)))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        self._ask(("import_page", group, page, bytes(data)))

    def _keep(self, *call: object) -> _Kept:
        """The child keeps the call's result, and drops those that are no longer wanted."""
        kept = _Kept(next(self._numbers))
        self._kept[kept.number] = kept
        self._ask(("keep", kept.number, list(self._kept), *call))
        return kept

    def _ask(self, message: object) -> Any:
        try:
            self._connection.send(message)
            if not self._connection.poll(self._stall_seconds):
                self.end()
                raise EngineDeadError(f"The GPU was silent for {self._stall_seconds:g} seconds.")
            answer = self._connection.recv()
        except (EOFError, OSError):
            self.end()
            raise EngineDeadError(
                f"The GPU was lost: its process ended with the status {self.process.returncode}."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _end(process: "subprocess.Popen[bytes]", connection: Link) -> None:
    process.kill()
    process.wait()
    connection.close()
