"""What llama.cpp's converter makes of each family runs as its source does."""

import shutil
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks import llama_cpp
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.families import FAMILIES
from tests.support.gguf_files import rewrite
from tests.support.peers import run

Q8_0 = gguf.GGMLQuantizationType.Q8_0
NAMES = [
    name for name, family in FAMILIES.items() if family.gguf is not None and not family.is_pooled
]


@pytest.fixture(scope="module")
def converted(family_folder, tmp_path_factory):
    folders = {}
    for name in NAMES:
        folders[name] = shutil.copytree(
            family_folder(name), tmp_path_factory.mktemp("gguf") / "model"
        )
        FAMILIES[name].prepare_for_gguf(folders[name])
    run(
        sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), *folders.values()
    )
    return folders


def logits(path):
    every_row = logits_in_chunks(load_executor(path), list(range(60)))
    return every_row[:, :400]  # The converter may drop padding.


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_the_sources(converted, name):
    folder = converted[name]
    assert (folder / "model.gguf").exists(), (folder / "error.txt").read_text()
    assert relative_error(logits(folder / "model.gguf"), logits(folder)) < 2e-3


def test_quantized_experts(converted, tmp_path):
    source = converted["qwen2_moe"] / "model.gguf"

    def quantize(tensors):
        for name in [name for name in tensors if "gate_exps" in name or "up_exps" in name]:
            tensors[name] = gguf.quantize(tensors[name][0], Q8_0), Q8_0

    rewrite(source, tmp_path / "q8.gguf", edit_tensors=quantize)
    errors = abs(logits(tmp_path / "q8.gguf") - logits(source))
    assert 0 < errors.mean() < 0.03 * abs(logits(source)).mean()


def test_experts_with_gate_and_up_in_one_tensor(converted, tmp_path):
    source = converted["granitemoe"] / "model.gguf"

    def fuse(tensors):
        for name in [name for name in tensors if "gate_exps" in name]:
            (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            tensors[name.replace("gate", "gate_up")] = np.concatenate([gate, up], axis=1), kind

    fused = rewrite(source, tmp_path / "fused.gguf", edit_tensors=fuse)
    np.testing.assert_array_equal(logits(fused), logits(source))


@pytest.mark.parametrize("kind", [gguf.GGMLQuantizationType.F32, Q8_0], ids=str)
@pytest.mark.parametrize("is_early", [False, True])
def test_latent_attention_in_both_forms(converted, tmp_path, is_early, kind):
    """Early files hold kv_b_proj as it is, and describe the heads that it makes."""
    folder = converted["deepseek_v2 lite"]
    source = load_file(folder / "model.safetensors")

    def store(tensors):
        for layer in range(2):
            own = {name: tensors.pop(f"blk.{layer}.attn_{name}_b.weight")[0] for name in "kv"}
            if is_early:
                own = {"kv": source[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]}
            for name, values in own.items():
                tensors[f"blk.{layer}.attn_{name}_b.weight"] = gguf.quantize(values, kind), kind

    early = {"head_count_kv": 4, "key_length": 44, "value_length": 48}
    early |= {"key_length_mla": None, "value_length_mla": None}
    metadata = {f"deepseek2.attention.{key}": value for key, value in early.items() if is_early}
    path = rewrite(folder / "model.gguf", tmp_path / "model.gguf", metadata, store)
    errors = abs(logits(path) - logits(folder))
    assert np.median(errors) < (0.02 if kind == Q8_0 else 1e-4) * np.median(abs(logits(folder)))
