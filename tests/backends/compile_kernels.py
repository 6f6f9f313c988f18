"""Compiles what a few models would launch on CUDA, for two architectures, without a GPU."""

from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from tests.conformance.cases import mixture
from tests.support.executors import ArrayModel, one_sequence, roomy
from tests.support.formats import random_matrix
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.kernels import sampling
from tokenmill.backends.torch.target import Target
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.router import Router
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer

OPTIONS = ("num_warps", "num_stages")
launches = {}


def record(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in OPTIONS if name in named}
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = named | {name: None for name, value in given.items() if value is None}
    signature = {name: mangle_type(value) for name, value in given.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    launches[repr((kernel.__name__, signature, constants))] = kernel, signature, constants, options


def launch_a_layer(formats, rows):
    """It has every kernel but the sampler's, with each of their options on."""
    random, model = np.random.default_rng(0), ArrayModel(Tracer())
    trace = model.tracer

    def linear(x, format, width):
        return trace.linear(x, model.weight(random_matrix(random, format, width, x.width)))

    x = model.input(np.ones((rows, 256)))
    x = trace.norm(trace.add(x, x), 256, 1e-5, True, *(model.weight(np.ones(256)) for _ in "wb"))
    queries, keys, values = linear(x, formats[0], 768).split(512, 128, 128)
    rotation = trace.rotation([1.0] * 64)
    style = AttentionStyle(128, 1.0, window=900, sinks=4, softcap=30.0, slopes=(1.0,) * 4)
    if formats[0] != "Q8_0":  # One of the layers keeps the sliding window.
        style = replace(style, mask="chunk", sink_logits=model.weight(np.ones(4)))
    queries, keys = (trace.rope(part, rotation, 128) for part in (queries, keys))
    x = linear(
        trace.attention(queries, (keys, values), style, trace.cache_slot(1, style)), formats[1], 256
    )
    gate_up, down = (
        [model.weight(random_matrix(random, formats[2], width, 256)) for _ in range(2)]
        for width in (512, 256)
    )
    result = mixture(model, x, trace.record(Router(x.split(2, 254)[0], 1)), gate_up, down)
    plan = ModelPlan({"main": trace.program(result)}, trace.weights, tuple(trace.state), 1024, 256)
    backend = TorchBackend(Target(torch.device("cpu"), torch.bfloat16, True, False), "compiler")
    batch = one_sequence(range(rows), 600 if rows == 1 else 0)
    if rows > 1:
        batch = replace(batch, extra_pages=np.full((1, rows, 2), -1, np.int32))
    backend.load(plan, model, roomy(plan)).forward(batch)


if __name__ == "__main__":
    JITFunction.run = record
    launch_a_layer(["IQ3_S", "e4m3", "bf16"], 1)
    launch_a_layer(["Q8_0", "e5m2", "Q4_K"], 1)
    launch_a_layer(["zero points", "three bits", "f32"], 40)
    sampling.draw(torch.zeros(1, 128256), torch.zeros(1), torch.zeros(1, dtype=torch.float64))
    for kernel, signature, constants, options in launches.values():
        for architecture in (80, 90):
            source = triton.compiler.ASTSource(kernel, signature, constants)
            built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
            print(kernel.__name__, architecture, len(built.asm["cubin"]), built.metadata.shared)
