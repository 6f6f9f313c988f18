"""MLC LLM's folder of each family gives the plan and the weights of its source.

mlc_conversions.json records what MLC's own converter made of each tiny checkpoint: its settings,
and for each tensor the shape, the sources and any change. `{}` stands for a layer or an expert.
"""

import json
import shutil
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.families import FAMILIES
from tests.support.mlc import CHATML, quantized, write_shards
from tokenmill.ir.ops.linear import Linear
from tokenmill.loading.checkpoints import open_model

CONVERSIONS = json.loads(Path(__file__).with_name("mlc_conversions.json").read_text())
# One for each way in which a folder departs from its source.
IN_CI = ("gemma3", "gpt2", "gpt_neox", "phi2", "qwen", "qwen2_moe", "qwen3_5", "rwkv5", "bert")


def ungrouped(values, config):
    """From each key head's queries, key and value, to all queries, all keys and all values."""
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads", heads)
    by_head = values.reshape(groups, heads // groups + 2, -1)
    return np.concatenate([part.ravel() for part in np.split(by_head, [-2, -1], axis=1)])


CHANGES = {
    None: lambda values, config: values,
    "plus one": lambda values, config: values + 1,
    "halved": lambda values, config: values / 2,
    "transposed": lambda values, config: values.T,
    "decay": lambda values, config: np.exp(-np.exp(values)),
    "ungrouped": ungrouped,
}


def convert(source, folder, conversion, quantizes=False):
    stored, arrays = load_file(source / "model.safetensors"), {}
    config = conversion["settings"]["model_config"]
    for pattern, layers, shape, names, change in conversion["tensors"]:
        for layer in layers:
            own = [name.replace("{}", str(layer), "{}" in pattern) for name in names]
            if "{}" in own[0]:
                members = ([name.format(expert) for name in own] for expert in count())
                present = takewhile(lambda parts: parts[0] in stored, members)
                own = [name for parts in present for name in parts]
            values = np.concatenate([stored[name] for name in own])
            values = np.zeros(shape) if change == "unused" else CHANGES[change](values, config)
            arrays[pattern.format(layer)] = values.reshape(shape).astype(np.float16)
    for name in [name for name in arrays if quantizes and name.endswith(".weight")]:
        if (weight := arrays[name]).ndim > 1 and not name.endswith(".gate.weight"):
            _, parts = quantized(name, arrays.pop(name).reshape(-1, weight.shape[-1]), "q4f16_1")
            for ending, part in parts.items():
                arrays[name.replace(".weight", f".{ending}")] = part.reshape(*weight.shape[:-1], -1)
    folder.mkdir()
    write_shards(folder, arrays, "tensor-cache.json")
    shutil.copy(source / "tokenizer.json", folder)
    own = {"quantization": "q4f16_1" if quantizes else "q0f16", "conv_template": CHATML}
    (folder / "mlc-chat-config.json").write_text(json.dumps(conversion["settings"] | own))
    return folder


def operations(plan):
    """Without the name of the head, which MLC may store again, and with the pooling left out."""
    ops = [op for program in plan.programs.values() for op in program.ops]
    named = [replace(op, weight="") if isinstance(op, Linear) else op for op in ops]
    return named[:-1] if plan.pooling else named


@pytest.mark.parametrize(
    ("name", "quantizes"),
    [
        *(
            pytest.param(name, False, marks=() if name in IN_CI else pytest.mark.slow)
            for name in CONVERSIONS
        ),
        ("mixtral", True),
        ("rwkv5", True),
    ],
)
def test_the_plan_and_the_weights_are_the_sources(tmp_path, caplog, name, quantizes):
    conversion, family = CONVERSIONS[name], FAMILIES[name]
    family = replace(family, settings=family.settings | conversion["changes"])
    source = open_model(str(family.make(tmp_path)))
    caplog.clear()
    own = open_model(str(convert(tmp_path, tmp_path / "mlc", conversion, quantizes)))
    assert not caplog.records
    assert operations(own.plan) == operations(source.plan)
    tensors = own.weights.stored_tensors()
    for key, tensor in source.weights.stored_tensors().items():
        wanted, found = (each.read(0, tensor.rows).dequantize() for each in (tensor, tensors[key]))
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        assert error < (0.12 if quantizes else 0.01), key
