"""Turns a plan into a `LoweredModel`. It needs no device, and does not import wgpu."""

import math

from tokenmill.backends.wgpu import attention, products, rows  # noqa: F401 - They fill the table.
from tokenmill.backends.wgpu.builder import OPERATIONS, Builder
from tokenmill.backends.wgpu.lowered import (
    LARGEST_DEFAULT_BUFFER,
    GroupPages,
    LayerPages,
    LoweredModel,
    Shader,
)
from tokenmill.backends.wgpu.storage import Storage
from tokenmill.contracts.backend import Capacity, WeightSource
from tokenmill.ir.ops import RowSet
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import BlockKeys, KeysAndValues, LayerState


def refusal(plan: ModelPlan) -> str | None:
    """What the plan needs and WebGPU lacks, in words that follow "cannot run"."""
    formats = (group.format for group in plan.state if group.kind != "recurrent")
    quantized = next((f"a {format} KV cache" for format in formats if format != "f16"), None)
    return OPERATIONS.refusal(plan) or quantized


def lower(
    plan: ModelPlan,
    weights: WeightSource,
    capacity: Capacity,
    largest_buffer: int = LARGEST_DEFAULT_BUFFER,
) -> LoweredModel:
    """Weights are split to fit `largest_buffer`. The caller checks the other buffers."""
    storage, state = Storage(plan.weights, weights, largest_buffer), []
    for group, pages in zip(plan.state, capacity.pages, strict=True):
        sizes = map(_page_bytes, group.layers)
        layers = [LayerPages(storage.zeros(pages * size), size) for size in sizes]
        state.append(GroupPages(group.kind, layers))
    shaders: dict[Shader, int] = {}
    programs = {}
    for name, program in plan.programs.items():
        tokens, outputs = capacity.rows_of(name, program)
        most_rows: dict[RowSet, int] = {"tokens": tokens, "outputs": outputs}
        build = Builder(program, storage, state, most_rows, plan.context_window)
        for op in program.ops:
            OPERATIONS.handler(op)(build, op)
        programs[name] = build.finish(shaders)
    return LoweredModel(list(shaders), storage.buffers, state, programs, storage.readers)


def _page_bytes(layer: LayerState) -> int:
    if isinstance(layer, KeysAndValues):
        return attention.page_bytes(layer)
    if isinstance(layer, BlockKeys):
        return attention.page_bytes(KeysAndValues(1, layer.size, 0), layer.stride)
    return 4 * math.prod(layer.shape)
