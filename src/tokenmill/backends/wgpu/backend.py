"""Finds a WebGPU adapter, says what it can run, and loads models onto it."""

from functools import cache
from typing import Any

import wgpu

from tokenmill.backends.wgpu.executor import WgpuExecutor
from tokenmill.backends.wgpu.gpu import Gpu, buffer_limits
from tokenmill.backends.wgpu.lowered import VERSION, LoweredModel
from tokenmill.backends.wgpu.lowering import lower, refusal
from tokenmill.contracts.backend import Capacity, Footprint, NativeExecutor, Peers, WeightSource
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.system import host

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
        self._largest_buffer = min(buffer_limits(self._adapter).values())
        info = self._adapter.info
        self.is_software = info["adapter_type"] == "CPU"
        self.description = f"{kind} ({info['device']}{', in software' * self.is_software})"
        self.kernels = self.arithmetic = (
            f"{self.description} {info['description']} wgpu {wgpu.__version__} form {VERSION}"
        )

    def available_memory(self) -> int:
        return host.available_memory()

    def refusal(self, plan: ModelPlan) -> str | None:
        return refusal(plan)

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        model = lower(plan, weights, capacity, self._largest_buffer)
        own = sum(buffer.size for buffer in model.buffers if buffer.has_content)
        state = {layer.buffer for group in model.state for layer in group.layers}
        buffers = sum(one.size for n, one in enumerate(model.buffers) if n not in state) - own
        logits = 2 * 4 * capacity.out_rows * plan.vocabulary_size
        sizes = [[layer.page_bytes for layer in group.layers] for group in model.state]
        # Each layer's part of an inferred cache must also fit one buffer.
        fitting = (self._largest_buffer // max(layers) * sum(layers) for layers in sizes if layers)
        most = min([_MOST_INFERRED_CACHE, *fitting])
        return Footprint(own, buffers + logits, tuple(map(sum, sizes)), most)

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: Peers | None = None
    ) -> NativeExecutor:
        if (refused := self.refusal(plan)) is not None:
            raise ModelLoadError(f"{self.description} cannot run {refused}.")
        model = lower(plan, weights, capacity, self._largest_buffer)
        self._check_sizes(model)
        try:
            return WgpuExecutor(Gpu(self._adapter), plan, model)
        except wgpu.GPUError as error:
            raise ModelLoadError(
                f"{self.description} cannot hold the model: {' '.join(str(error).split())} "
                "Try quantization q4, or a lower max_total_sequence_length."
            ) from None

    def _check_sizes(self, model: LoweredModel) -> None:
        largest = self._largest_buffer
        for group in (group for group in model.state if group.layers):
            layer = max(group.layers, key=lambda layer: layer.page_bytes)
            if model.buffers[layer.buffer].size <= largest:
                continue
            pages = largest // layer.page_bytes
            if group.kind == "recurrent":
                raise ModelLoadError(
                    f"A buffer of {self.description} holds only {pages} of a layer's recurrent "
                    "states. Set a lower max_num_sequence or max_total_sequence_length."
                )
            raise ModelLoadError(
                f"A buffer of {self.description} holds a layer's KV cache for "
                f"{PAGE_TOKENS * pages} tokens. Set max_total_sequence_length to that or less."
            )
        if (size := max(buffer.size for buffer in model.buffers)) > largest:
            raise ModelLoadError(
                f"The longest input needs a buffer of {size >> 20} MiB, and those of "
                f"{self.description} have at most {largest >> 20}. Set a lower "
                "max_single_sequence_length, or for pictures a lower max_image_tokens."
            )
