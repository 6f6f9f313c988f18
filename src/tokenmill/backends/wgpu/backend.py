"""Finds a WebGPU adapter, says what it can run, and loads models onto it."""

from functools import cache
from typing import Any

import wgpu

from tokenmill.backends.gpu_layout import weight_bytes
from tokenmill.backends.wgpu.executor import WgpuExecutor, layer_page_bytes
from tokenmill.backends.wgpu.gpu import Gpu, buffer_limits
from tokenmill.backends.wgpu.lowering import MOST_ROWS, OPERATIONS
from tokenmill.contracts.backend import Capacity, Footprint, NativeExecutor, Peers, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.passes import assign_buffers
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.system import host

_LARGEST_HEAD = 512
_MOST_INFERRED_CACHE = 1_200_000_000
_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_INTERFACES = {"vulkan": ("Vulkan", "D3D12"), "metal": ("Metal",)}


@cache
def _adapters() -> list[Any]:
    """Drivers print their complaints at each search."""
    return list(wgpu.gpu.enumerate_adapters_sync())


class WgpuBackend:
    # WebGPU does not tell how much a card has, so models are sized by the host's.
    has_own_memory = False

    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.index = kind, index
        fitting = [one for one in _adapters() if one.info["backend_type"] in _INTERFACES[kind]]
        fitting.sort(key=lambda one: _KINDS.index(one.info["adapter_type"]))
        if index >= len(fitting):
            raise ConfigError(
                f"The device {kind}:{index} is not available: wgpu finds {len(fitting)} adapters."
            )
        self._adapter = fitting[index]
        info = self._adapter.info
        self.is_software = info["adapter_type"] == "CPU"
        self.description = f"{kind} ({info['device']}{', in software' * self.is_software})"
        self.kernels = self.arithmetic = (
            f"{self.description} {info['description']} wgpu {wgpu.__version__}"
        )

    def available_memory(self) -> int:
        return host.available_memory()

    def refusal(self, plan: ModelPlan) -> str | None:
        if plan.task != "generate" or plan.source is not None or plan.images is not None:
            return "encoders, such as those of embeddings, translation and images"
        if (refused := OPERATIONS.refusal(plan)) is not None:
            return refused
        for op in (op for program in plan.programs.values() for op in program.ops):
            if isinstance(op, Attention) and (
                op.style.head_size % 2 or op.style.head_size > _LARGEST_HEAD
            ):
                return f"heads of the size {op.style.head_size}"
        return next((f"a {one.format} KV cache" for one in plan.state if one.format != "f16"), None)

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        live = (
            buffer for own in plan.programs.values() for buffer in set(assign_buffers(own).values())
        )
        buffers = 4 * MOST_ROWS * sum(buffer.width for buffer in live)
        pages = tuple(sum(map(layer_page_bytes, group.layers)) for group in plan.state)
        logits = 2 * 4 * capacity.out_rows * plan.vocabulary_size
        own = weight_bytes(plan.weights, weights)
        return Footprint(own, buffers + logits, pages, self._most_inferred_cache(plan))

    def _most_inferred_cache(self, plan: ModelPlan) -> int:
        """Each layer's part must also fit one buffer."""
        layers = min((len(group.layers) for group in plan.state), default=1)
        return min(_MOST_INFERRED_CACHE, layers * min(buffer_limits(self._adapter).values()))

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: Peers | None = None
    ) -> NativeExecutor:
        if (refused := self.refusal(plan)) is not None:
            raise ModelLoadError(f"{self.description} cannot run {refused}.")
        gpu = Gpu(self._adapter)
        for group, pages in zip(plan.state, capacity.pages, strict=True):
            most = gpu.largest_buffer // max(map(layer_page_bytes, group.layers))
            if pages > most:
                raise ModelLoadError(
                    f"A buffer of {self.description} holds a layer's KV cache for "
                    f"{PAGE_TOKENS * most} tokens. Set max_total_sequence_length to that or less."
                )
        try:
            return WgpuExecutor(gpu, plan, weights, capacity)
        except wgpu.GPUError as error:
            raise ModelLoadError(
                f"{self.description} cannot hold the model: {' '.join(str(error).split())} "
                "Try quantization q4, or a lower max_total_sequence_length."
            ) from None
