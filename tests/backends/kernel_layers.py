"""Layers with the columns and heads of real models, which together launch every Triton kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.conformance.cases import attention, mixture
from tests.support.formats import random_matrix
from tokenmill.ir.ops.attention import DistanceBias
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.router import Router
from tokenmill.ir.ops.sum_groups import SumGroups


class Layer(NamedTuple):
    name: str
    trace: Callable
    rows: tuple[int, ...]
    cache: str = "f16"
    is_invariant: bool = True


def inputs(model, *widths):
    return model.input(np.ones((1, sum(widths)))).split(*widths)


def vector(model, length):
    return model.weight(np.ones(length))


def matrix(model, format, rows, columns):
    return model.weight(random_matrix(np.random.default_rng(0), format, rows, columns))


def linear(format, model):
    return model.tracer.linear(*inputs(model, 4096), matrix(model, format, 128, 4096))


def rowwise(model):
    trace, (x, added) = model.tracer, inputs(model, 4096, 4096)
    normed = trace.norm(trace.add(x, added), 4096, 1e-5, True, *(vector(model, 4096) for _ in "wb"))
    return trace.mean_rows(trace.emit(SumGroups(trace.gate(normed), 64)))


def rotary_attention(heads, kv_heads, size, model, **style):
    queries, keys, values = inputs(model, heads * size, kv_heads * size, kv_heads * size)
    rotation = model.tracer.rotation([1.0] * (size // 2))
    queries, keys = (model.tracer.rope(x, rotation, size) for x in (queries, keys))
    return attention(model, (queries, keys, values), size, **style)


def encoder_attention(model):
    bias = DistanceBias(vector(model, 12 * 3), (2, 1, 0, 1, 2))
    parts = inputs(model, 768, 768, 768)
    return attention(model, parts, 64, is_cached=False, mask="bidirectional", distance_bias=bias)


def latent_attention(model):
    queries, keys = inputs(model, 16 * 192, 576)
    absorbed = model.tracer.emit(GroupedLinear(queries, matrix(model, "bf16", 8192, 128), 16, 64))
    return attention(model, (absorbed, keys, None), 576, value_size=512, values_in_keys=True)


def delta_rule(model):
    x, decay, strength = inputs(model, 8192, 32, 32)
    parts = model.tracer.emit(Convolve(x, vector(model, 4 * 8192), 4)).split(2048, 2048, 4096)
    return model.tracer.emit(Recurrence(*parts, decay, 128, 128, strength))


def mamba2(model):
    *parts, strength = inputs(model, 128, 128, 48 * 64, 48, 48)
    return model.tracer.emit(Recurrence(*parts, 128, 64, strength, vector(model, 48)))


def rwkv7(model):
    *parts, strength, removal = inputs(model, *[2048] * 6)
    return model.tracer.emit(Recurrence(*parts, 64, 64, strength, None, removal))


def experts(model):
    x, logits = inputs(model, 512, 16)
    choice = Router(logits, 4, "sigmoid", True, bias=vector(model, 16), groups=4, top_groups=2)
    gate_up = [matrix(model, "Q4_K", 512, 512) for _ in range(16)]
    down = [matrix(model, "MXFP4", 128, 256) for _ in range(16)]
    return mixture(model, x, model.tracer.record(choice), gate_up, down)


def lora(model):
    pairs = [(matrix(model, "f32", r, 4096), matrix(model, "f32", 4096, r)) for r in (8, 16)]
    return model.tracer.emit(LoRA(*inputs(model, 4096, 4096), tuple(pairs)))


_LLAMA = partial(rotary_attention, 32, 8, 128)
_GEMMA = partial(rotary_attention, 8, 4, 256, mask="spans", window=1024, sinks=4, softcap=50.0)
LAYERS = [
    Layer("Q4_0", partial(linear, "Q4_0"), (1, 64, 128)),
    Layer("Q4_K", partial(linear, "Q4_K"), (1, 128)),
    Layer("Q4_K not invariant", partial(linear, "Q4_K"), (128,), is_invariant=False),
    Layer("GPTQ", partial(linear, "zero points"), (1,)),
    Layer("IQ4_NL", partial(linear, "IQ4_NL"), (1,)),
    Layer("Q6_K", partial(linear, "Q6_K"), (1, 128)),
    Layer("e4m3", partial(linear, "e4m3"), (1,)),
    Layer("e4m3 not invariant", partial(linear, "e4m3"), (128,), is_invariant=False),
    Layer("bf16", partial(linear, "bf16"), (1, 128)),
    Layer("f32", partial(linear, "f32"), (1,)),
    Layer("Llama", _LLAMA, (1, 64)),
    Layer("Llama not invariant", _LLAMA, (1,), is_invariant=False),
    Layer("Llama q8", _LLAMA, (1, 64), "q8"),
    Layer("Gemma 3", _GEMMA, (64,)),
    Layer("encoder", encoder_attention, (64,)),
    Layer("latent", latent_attention, (1,)),
    Layer("rows", rowwise, (2,)),
    Layer("delta rule", delta_rule, (1,)),
    Layer("Mamba-2", mamba2, (1,)),
    Layer("RWKV-7", rwkv7, (1,)),
    Layer("experts", experts, (1, 64)),
    Layer("LoRA", lora, (1,)),
]
