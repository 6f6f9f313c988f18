"""A WebGPU device: its buffers, its kernels, and submissions that are bounded in time."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

# Far below the two seconds after which a driver resets the device, and short for a desktop.
SECONDS_A_SUBMISSION = 0.05
_FIRST_RATE = 2e8
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST

Buffer = Any


@dataclass(frozen=True)
class Kernel:
    """A compiled shader, with its buffers and numbers bound."""

    pipeline: Any
    bindings: Any


@dataclass(frozen=True)
class Dispatch:
    kernel: Kernel
    groups: tuple[int, int]
    work: float
    """Its estimated cost, in multiplications."""


def buffer_limits(adapter: Any) -> dict[str, int]:
    names = ("max-storage-buffer-binding-size", "max-buffer-size")
    return {name: adapter.limits[name] for name in names}


class Gpu:
    def __init__(self, adapter: Any) -> None:
        limits = buffer_limits(adapter)
        self.device = adapter.request_device_sync(required_limits=limits)
        self.largest_buffer: int = min(limits.values())
        self.rate = _FIRST_RATE
        """Work a second, as measured."""
        self._pipelines: dict[str, Any] = {}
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

    def copy(self, moves: Iterable[tuple[Buffer, int, int, int]], through: Buffer) -> None:
        """Each move is a buffer, a source, a target and a size. A buffer cannot be both ends."""
        encoder = self.device.create_command_encoder()
        for buffer, source, target, size in moves:
            encoder.copy_buffer_to_buffer(buffer, source, through, 0, size)
            encoder.copy_buffer_to_buffer(through, 0, buffer, target, size)
        self.device.queue.submit([encoder.finish()])

    def wait(self) -> None:
        """Waits for all submitted work. Raises if the device is lost."""
        self.read(self._fence, 0, 4)

    def kernel(
        self,
        sources: Sequence[str],
        constants: Mapping[str, int | bool],
        numbers: Mapping[str, int | float],
        buffers: Mapping[str, tuple[str, Buffer]],
    ) -> Kernel:
        """The sources see `constants` by name, and `numbers` as fields of `own`.

        Each buffer has its element's type. Only the one called "out" can be written.
        """
        fields = ", ".join(
            f"{n}: {'f32' if isinstance(v, float) else 'u32'}" for n, v in numbers.items()
        )
        lines = [f"const {name} = {str(value).lower()};" for name, value in constants.items()]
        lines += [f"struct Own {{ {fields} }}", "@group(0) @binding(0) var<uniform> own: Own;"]
        for index, (name, (kind, _)) in enumerate(buffers.items(), 1):
            access = "read_write" if name == "out" else "read"
            lines.append(
                f"@group(0) @binding({index}) var<storage, {access}> {name}: array<{kind}>;"
            )
        key = "\n".join([*lines, *sources])
        if key not in self._pipelines:
            folder = files("tokenmill.backends.wgpu") / "kernels"
            texts = [(folder / f"{name}.wgsl").read_text("utf-8") for name in ("batch", *sources)]
            self._pipelines[key] = self._compile("\n".join([*lines, *texts]), list(buffers))
        pipeline, layout = self._pipelines[key]

        packed = b"".join(
            (np.float32 if isinstance(v, float) else np.uint32)(v).tobytes()
            for v in numbers.values()
        )
        own = self.device.create_buffer_with_data(
            data=packed.ljust(128, b"\0"), usage=wgpu.BufferUsage.UNIFORM
        )
        bound = enumerate([own, *(buffer for _, buffer in buffers.values())])
        entries = [{"binding": index, "resource": {"buffer": buffer}} for index, buffer in bound]
        return Kernel(pipeline, self.device.create_bind_group(layout=layout, entries=entries))

    def run(self, dispatches: Iterable[Dispatch]) -> None:
        """Submits the dispatches in groups, each sized by the measured rate to take little time."""
        gathered: list[Dispatch] = []
        work = 0.0
        for dispatch in dispatches:
            if gathered and work + dispatch.work > self.rate * SECONDS_A_SUBMISSION:
                self._submit(gathered, work)
                gathered, work = [], 0.0
            gathered.append(dispatch)
            work += dispatch.work
        self._submit(gathered, work)

    def _submit(self, dispatches: Sequence[Dispatch], work: float) -> None:
        encoder = self.device.create_command_encoder()
        computing = encoder.begin_compute_pass()
        for dispatch in dispatches:
            computing.set_pipeline(dispatch.kernel.pipeline)
            computing.set_bind_group(0, dispatch.kernel.bindings)
            computing.dispatch_workgroups(*dispatch.groups)
        computing.end()
        commands = encoder.finish()
        start = time.perf_counter()
        self.device.queue.submit([commands])
        self.wait()
        self.observe(work, time.perf_counter() - start)

    def observe(self, work: float, seconds: float) -> None:
        """Updates the rate. A slow submission counts at once, and quick ones by degrees."""
        measured = work / max(seconds, 1e-6)
        if seconds > SECONDS_A_SUBMISSION:
            self.rate = min(self.rate, measured)
        elif measured > self.rate:
            self.rate = min(measured, 2 * self.rate)

    def _compile(self, code: str, names: Sequence[str]) -> tuple[Any, Any]:
        kinds = [
            "uniform",
            *("storage" if name == "out" else "read-only-storage" for name in names),
        ]
        entries = [
            {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for index, kind in enumerate(kinds)
        ]
        layout = self.device.create_bind_group_layout(entries=entries)
        pipeline = self.device.create_compute_pipeline(
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.device.create_shader_module(code=code), "entry_point": "main"},
        )
        return pipeline, layout
