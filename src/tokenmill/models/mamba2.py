"""The Mamba-2 mixer (arXiv:2405.21060), under Granite's config keys and tensor names."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufSources, GgufTensor
from tokenmill.ir.ops import Activation, Value
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.models.config import Config
from tokenmill.models.layers import Layers

GGUF_KEYS = {
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_ssm": "ssm.inner_size",
}
GGUF_TENSORS = {
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
}
# JSON has no infinity, so transformers 5 writes it as an object, and others as a huge number.
_NO_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}], [0, 1e308], [0, sys.float_info.max])


def mamba2(model: Layers, x: Value, name: str, function: Activation) -> Value:
    """From [tokens, hidden] to the input of `out_proj`, [tokens, mamba_d_ssm]."""
    trace, config = model.trace, model.config
    inner, heads = config.size("mamba_d_ssm"), config.size("mamba_n_heads")
    groups, state_size = config.size("mamba_n_groups"), config.size("mamba_d_state")
    if inner % heads or heads % groups:
        raise config.error(f"Mamba cannot have {heads} heads in {groups} groups of {inner} values")
    widths = (inner, groups * state_size, groups * state_size)
    has_bias = config.flag("mamba_proj_bias", False)
    projected = model.linear(x, f"{name}.in_proj", inner + sum(widths) + heads, has_bias)
    gate, mixed, raw_step = projected.split(inner, sum(widths), heads)

    taps, has_bias = config.size("mamba_d_conv"), config.flag("mamba_conv_bias", True)
    convolved = convolution(model, mixed, f"{name}.conv1d", taps, has_bias)
    values, keys, queries = trace.activate(convolved, function).split(*widths)
    step, decay = discretize(model, raw_step, name)
    skip = model.vector(f"{name}.D", heads)
    scanned = trace.emit(
        Recurrence(queries, keys, values, decay, state_size, inner // heads, step, skip)
    )
    gated = trace.multiply(scanned, trace.activate(gate, "silu"))
    weight = model.vector(f"{name}.norm.weight", inner)
    return trace.norm(gated, inner // groups, model.norms.epsilon, weight=weight)


def convolution(model: Layers, x: Value, name: str, taps: int, has_bias: bool = False) -> Value:
    """The causal depthwise `nn.Conv1d` of this name."""
    weight = model.vector(f"{name}.weight", x.width * taps)
    bias = model.vector(f"{name}.bias", x.width) if has_bias else None
    return model.trace.emit(Convolve(x, weight, taps, bias))


def discretize(model: Layers, raw_step: Value, name: str) -> tuple[Value, Value]:
    """Each head's step, softplus(raw_step + dt_bias), and its decay, exp(-exp(A_log) * step)."""
    trace, heads = model.trace, raw_step.width
    biased = trace.add(raw_step, trace.constant(model.vector(f"{name}.dt_bias", heads)))
    rate = trace.activate(trace.constant(model.vector(f"{name}.A_log", heads)), "exp")
    step = trace.activate(biased, "softplus")
    return step, trace.activate(trace.multiply(step, rate), "exp", before=-1)


def refuse_step_limit(config: Config, key: str = "time_step_limit") -> None:
    limit = config.values.get(key, _NO_LIMITS[0])
    if not isinstance(limit, list | tuple) or list(limit) not in _NO_LIMITS:
        raise config.error(f"{key} {limit!r} is not supported")


def gguf_sources(config: Mapping[str, Any]) -> GgufSources:
    return [{"mamba.A_log": GgufTensor("ssm_a", is_negative_exp=True)}]


def biases_from_gguf(header: GgufHeader) -> dict[str, Any]:
    """The shared keys look only at the first layer, which here has just one kind of mixer."""
    tensors = {
        "mamba_conv_bias": "ssm_conv1d.bias",
        "mamba_proj_bias": "ssm_in.bias",
        "attention_bias": "attn_output.bias",
        "mlp_bias": "ffn_up.bias",
    }
    return {key: any(header.layers_with(tensor)) for key, tensor in tensors.items()}
