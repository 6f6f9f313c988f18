"""A WebGPU device: its buffers, its kernels, and submissions that are bounded in time."""

import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

from tokenmill.backends.wgpu.lowered import Shader

# Far below the two seconds after which a driver resets the device, and short for a desktop.
SECONDS_A_SUBMISSION = 0.05
_FIRST_RATE = 2e8
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READ = "read-only-storage"
_DEFAULT_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
}

Buffer = Any


class Kernel(NamedTuple):
    """A compiled shader, with its buffers and numbers bound."""

    pipeline: Any
    bindings: Any


class Command(NamedTuple):
    kernel: Kernel
    groups: tuple[int, int, int]
    work: float
    """Its estimated cost, in multiplications."""


def buffer_limits(adapter: Any) -> dict[str, int]:
    names = ("max-storage-buffer-binding-size", "max-buffer-size")
    return {name: adapter.limits[name] for name in names}


class Gpu:
    def __init__(self, adapter: Any) -> None:
        self.device = _device(adapter)
        self.rate = _FIRST_RATE
        """Work a second, as measured."""
        self._fence = self.buffer(4)

    def buffer(self, size: int) -> Buffer:
        return self.device.create_buffer(size=max(16, size + -size % 4), usage=_USAGE)

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self.buffer(array.nbytes)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: Buffer, array: NDArray[Any], start: int = 0) -> None:
        if array.size:
            self.device.queue.write_buffer(
                buffer, start, np.ascontiguousarray(array).view(np.uint8)
            )

    def read(self, buffer: Buffer, start: int, size: int) -> memoryview:
        data: memoryview = self.device.queue.read_buffer(buffer, start, size)
        return data

    def copy(self, moves: Iterable[tuple[Buffer, int, Buffer, int, int]]) -> None:
        """Each move is a buffer and a start in it, another buffer and a start, and a size."""
        encoder = self.device.create_command_encoder()
        for move in moves:
            encoder.copy_buffer_to_buffer(*move)
        self.device.queue.submit([encoder.finish()])

    def wait(self) -> None:
        """Waits for all submitted work. Raises if the device is lost."""
        self.read(self._fence, 0, 4)

    def kernel(self, shader: Shader, numbers: Sequence[int], buffers: Sequence[Buffer]) -> Kernel:
        pipeline, layout = _pipeline(self.device, shader)
        words = np.zeros(len(numbers) + -len(numbers) % 4, np.uint32)
        words[: len(numbers)] = numbers
        own = self.device.create_buffer_with_data(data=words, usage=wgpu.BufferUsage.UNIFORM)
        return Kernel(pipeline, self._bind_group(layout, [own, *buffers]))

    def bind_batch(self, buffer: Buffer) -> Any:
        return self._bind_group(_layout(self.device, (_READ,)), [buffer])

    def run(self, commands: Iterable[Command], batch: Any) -> None:
        """Submits the commands in groups, each sized by the measured rate to take little time."""
        gathered: list[Command] = []
        work = 0.0
        for command in commands:
            if gathered and work + command.work > self.rate * SECONDS_A_SUBMISSION:
                self._submit(gathered, batch, work)
                gathered, work = [], 0.0
            gathered.append(command)
            work += command.work
        if gathered:
            self._submit(gathered, batch, work)

    def _submit(self, commands: Sequence[Command], batch: Any, work: float) -> None:
        encoder = self.device.create_command_encoder()
        computing = encoder.begin_compute_pass()
        computing.set_bind_group(1, batch)
        for command in commands:
            computing.set_pipeline(command.kernel.pipeline)
            computing.set_bind_group(0, command.kernel.bindings)
            computing.dispatch_workgroups(*command.groups)
        computing.end()
        encoded = encoder.finish()
        start = time.perf_counter()
        self.device.queue.submit([encoded])
        self.wait()
        self.observe(work, time.perf_counter() - start)

    def observe(self, work: float, seconds: float) -> None:
        """Updates the rate. A slow submission counts at once, and quick ones by degrees."""
        measured = work / max(seconds, 1e-6)
        if seconds > SECONDS_A_SUBMISSION:
            self.rate = min(self.rate, measured)
        elif measured > self.rate:
            self.rate = min(measured, 2 * self.rate)

    def _bind_group(self, layout: Any, buffers: Sequence[Buffer]) -> Any:
        entries = [{"binding": n, "resource": {"buffer": one}} for n, one in enumerate(buffers)]
        return self.device.create_bind_group(layout=layout, entries=entries)


@cache
def _device(adapter: Any) -> Any:
    """Only buffers may exceed the default limits, so a kernel that runs here runs anywhere."""
    return adapter.request_device_sync(required_limits=_DEFAULT_LIMITS | buffer_limits(adapter))


@cache
def _layout(device: Any, kinds: tuple[str, ...]) -> Any:
    entries = [
        {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
        for index, kind in enumerate(kinds)
    ]
    return device.create_bind_group_layout(entries=entries)


@cache
def _pipeline(device: Any, shader: Shader) -> tuple[Any, Any]:
    """With the layout of its first bind group."""
    own = _layout(device, ("uniform", *("storage" if one else _READ for one in shader.writes)))
    layout = device.create_pipeline_layout(bind_group_layouts=[own, _layout(device, (_READ,))])
    compute = {"module": device.create_shader_module(code=shader.code), "entry_point": "main"}
    return device.create_compute_pipeline(layout=layout, compute=compute), own
