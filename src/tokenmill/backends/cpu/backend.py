"""Chooses the instruction set and the threads, and loads models onto them."""

import logging
import os
import platform
import time
from pathlib import Path
from weakref import WeakValueDictionary

import xxhash

from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.footprint import footprint
from tokenmill.backends.cpu.lowering import OPERATIONS
from tokenmill.backends.cpu.memory import allocate
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.contracts.backend import Capacity, Footprint, NativeExecutor, Peers, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.native import _native
from tokenmill.system import host, variables

logger = logging.getLogger(__name__)

_MAX_THREADS = 1024
_PROBE_REPEATS = 5
_PROBE_MIB = 1024
# Engines that ask for the same threads take turns on one pool, instead of fighting for cores.
# The key holds the process id because a forked child inherits no threads.
_devices: WeakValueDictionary[tuple[int, str, int], _native.Device] = WeakValueDictionary()


def choose_instruction_set() -> str:
    supported = _native.supported_instruction_sets()
    forced = variables.ISA.read().strip().lower()
    if forced and forced not in supported:
        raise ConfigError(
            f"TOKENMILL_ISA is {forced!r}, but this processor runs only {', '.join(supported)}."
        )
    return forced or supported[-1]


class CpuBackend:
    has_own_memory = is_software = False

    def __init__(self, threads: int | None = None) -> None:
        self.kernels = self.instruction_set = choose_instruction_set()
        budget = host.thread_budget()
        if threads is not None and (type(threads) is not int or not 1 <= threads <= _MAX_THREADS):
            raise ConfigError(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}.")
        if threads is not None and threads > budget.count:
            logger.warning(
                "%d threads may be slower than %d (%s).", threads, budget.count, budget.reason
            )
        self.threads = threads or budget.count
        self._threads_reason = "as asked" if threads else budget.reason

    @property
    def description(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"cpu ({self.instruction_set}), {threads} ({self._threads_reason})"

    @property
    def arithmetic(self) -> str:
        # Sines and cosines come from the C library.
        build = xxhash.xxh3_128_hexdigest(Path(_native.__file__).read_bytes())
        return repr((self.instruction_set, build, platform.libc_ver()))

    def available_memory(self) -> int:
        return host.available_memory()

    def refusal(self, plan: ModelPlan) -> str | None:
        return OPERATIONS.refusal(plan)

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        return footprint(plan, weights, capacity, self.threads)

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: Peers | None = None
    ) -> CpuExecutor:
        return self._load(plan, weights, capacity, peers, lender=None)

    def load_beside(
        self, lender: NativeExecutor, plan: ModelPlan, weights: WeightSource, capacity: Capacity
    ) -> CpuExecutor:
        assert isinstance(lender, CpuExecutor), "this back end has loaded it"
        return self._load(plan, weights, capacity, None, lender)

    def _load(
        self,
        plan: ModelPlan,
        weights: WeightSource,
        capacity: Capacity,
        peers: Peers | None,
        lender: CpuExecutor | None,
    ) -> CpuExecutor:
        OPERATIONS.require(plan, self.description)
        nodes = host.memory_nodes(self.threads)
        packed = PackedWeights(plan, weights, nodes, self.threads, capacity.resident_experts)
        try:
            return CpuExecutor(self._device(), plan, packed, capacity, peers, lender, nodes)
        except MemoryError:
            raise ModelLoadError(
                "The system refused the memory for the KV cache and the buffers. "
                "Try a lower max_total_sequence_length or prefill_chunk_size."
            ) from None

    def measure_bandwidth(self) -> float:
        """The most bytes a second that these threads read from memory."""
        device = self._device()
        size = max(1, min(_PROBE_MIB, self.available_memory() // 4 >> 20)) << 20
        data = allocate(size, host.memory_nodes(self.threads))
        data.fill(1)
        seconds = []
        for _ in range(_PROBE_REPEATS):
            start = time.perf_counter()
            device.read_memory(data)
            seconds.append(time.perf_counter() - start)
        return size / min(seconds)

    def _device(self) -> _native.Device:
        key = (os.getpid(), self.instruction_set, self.threads)
        device = _devices.get(key)
        if device is None:
            device = _devices[key] = _native.Device(self.instruction_set, self.threads)
            # Worker 0 is the caller, whose affinity the threads that it starts would inherit.
            for worker, cpus in enumerate(host.cpus_of_threads(self.threads)[1:], 1):
                if not device.pin(worker, sorted(cpus)):
                    logger.info("The system does not let threads be pinned.")
                    break
        return device
