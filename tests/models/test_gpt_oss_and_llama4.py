"""gpt-oss and Llama 4 in the forms in which they are published."""

import json
import logging
import shutil
import sys

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks import llama_cpp
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.gguf_files import rewrite
from tests.support.peers import run
from tests.workbench.test_conversion import convert
from tokenmill import ModelLoadError
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.state import StateGroup
from tokenmill.loading.checkpoints import open_model
from tokenmill.models.config import Overrides
from tokenmill.models.family import plan_model
from tokenmill.scheduler.groups import passed_pages

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "attention_bias": True,
    "experts_per_token": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "hidden_size": 2880,
    "initial_context_length": 4096,
    "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
    | {"original_max_position_embeddings": 4096, "truncate": False},
    "rope_theta": 150000,
    "router_aux_loss_coef": 0.9,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "vocab_size": 201088,
}
SCOUT_TEXT = {
    "model_type": "llama4_text",
    "attention_chunk_size": 8192,
    "attn_scale": 0.1,
    "attn_temperature_tuning": 4,
    "floor_scale": 8192,
    "for_llm_compressor": False,
    "head_dim": 128,
    "hidden_size": 5120,
    "interleave_moe_layer_step": 1,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "max_position_embeddings": 10485760,
    "no_rope_layers": [],
    "num_attention_heads": 40,
    "num_experts_per_tok": 1,
    "num_hidden_layers": 48,
    "num_key_value_heads": 8,
    "num_local_experts": 16,
    "rope_scaling": {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0}
    | {"high_freq_factor": 1.0, "original_max_position_embeddings": 8192},
    "rope_theta": 500000.0,
    "router_jitter_noise": 0.0,
    "use_qk_norm": True,
    "vocab_size": 202048,
}
SCOUT = {"model_type": "llama4", "text_config": SCOUT_TEXT, "tie_word_embeddings": False}


def logits(path, device="cpu"):
    return logits_in_chunks(load_executor(path, device), list(range(5, 65)), [31])


def copy_of(folder, target, edit=None):
    shutil.copytree(folder, target)
    if edit is not None:
        edit_tensors(target, edit)
    return target


@pytest.mark.parametrize(
    ("config", "masks"),
    [
        (GPT_OSS_20B, [("causal", 128), ("causal", None)] * 12),
        (SCOUT, [*[("chunk", 8192)] * 3, ("causal", None)] * 12),
    ],
    ids=["gpt-oss", "scout"],
)
def test_the_published_config_is_read_without_a_warning(caplog, config, masks):
    with caplog.at_level(logging.WARNING):
        operations = plan_model(config).programs["main"].ops
    styles = [op.style for op in operations if isinstance(op, Attention)]
    assert [(style.mask, style.window) for style in styles] == masks
    assert not caplog.records


def test_a_window_within_a_chunk_is_refused():
    with pytest.raises(ModelLoadError, match="at least the chunk size of 8192"):
        plan_model(SCOUT, overrides=Overrides(sliding_window=4096))


def test_the_pages_of_earlier_chunks_are_freed():
    group = StateGroup("window", window=40, is_chunked=True)
    freed = [passed_pages(group, computed) for computed in (39, 40, 79, 80)]
    assert freed == [range(0), range(2), range(2), range(5)]


@pytest.mark.parametrize("ending", ["sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias"])
def test_leaving_out_a_tensor_of_gpt_oss_would_be_noticed(family_folder, tmp_path, ending):
    def leave_out(tensors):
        for name in [name for name in tensors if name.endswith(ending)]:
            tensors[name].fill_(-100 if ending == "sinks" else 0)

    without = copy_of(family_folder("gpt_oss"), tmp_path / "model", leave_out)
    assert relative_error(logits(without), logits(family_folder("gpt_oss"))) > 0.02


@pytest.fixture(scope="module")
def mxfp4(family_folder, tmp_path_factory):
    """A folder with random MXFP4 experts, and one with the floats that transformers makes of it."""
    root, random, packed = tmp_path_factory.mktemp("mxfp4"), torch.Generator().manual_seed(0), {}

    def widen(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors[name].shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=random, dtype=torch.uint8)
            packed[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors[name] = floats.contiguous()

    def pack(tensors):
        for name, own in packed.items():
            del tensors[name]
            tensors |= own

    floats = copy_of(family_folder("gpt_oss"), root / "floats", widen)
    edit_json(floats / "config.json", swiglu_limit=7.0)
    folder = copy_of(floats, root / "packed", pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, floats


def test_mxfp4_experts_keep_their_size_and_values(mxfp4):
    folder, floats = mxfp4
    np.testing.assert_array_equal(logits(folder, "reference"), logits(floats, "reference"))
    assert np.median(abs(logits(folder) - logits(floats))) < 0.02
    (part,) = open_model(str(folder)).weights.parts("model.layers.0.mlp.experts.3.down_proj.weight")
    assert part.format.name == "MXFP4"


def test_convert_keeps_the_biases_of_each_expert(family_folder, tmp_path):
    folder = family_folder("gpt_oss")
    np.testing.assert_array_equal(logits(convert(folder, tmp_path, "f32")), logits(folder))


def test_llama4_experts_may_be_stored_one_by_one(family_folder, tmp_path):
    """So are the FP8 checkpoints."""

    def unstack(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            prefix = name.removesuffix("gate_up_proj")
            gate, up = tensors.pop(name).chunk(2, dim=2)
            stacks = {"gate": gate, "up": up, "down": tensors.pop(f"{prefix}down_proj")}
            for layer, stack in stacks.items():
                for number, member in enumerate(stack):
                    tensors[f"{prefix}{number}.{layer}_proj.weight"] = member.T.contiguous()

    apart = copy_of(family_folder("llama4_text"), tmp_path / "model", unstack)
    np.testing.assert_array_equal(logits(apart), logits(family_folder("llama4_text")))


@pytest.fixture(scope="module")
def files(mxfp4, family_folder, tmp_path_factory):
    llama4 = copy_of(family_folder("llama4_text"), tmp_path_factory.mktemp("llama4") / "model")
    edit_json(llama4 / "config.json", use_qk_norm=False, attn_temperature_tuning=False)
    run(sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), mxfp4[0], llama4)
    return mxfp4[0] / "model.gguf", llama4 / "model.gguf"


@pytest.mark.slow
def test_gpt_oss_from_mxfp4_in_gguf(mxfp4, files):
    assert relative_error(logits(files[0], "reference"), logits(mxfp4[1], "reference")) < 2e-3


@pytest.mark.slow
def test_gpt_oss_under_the_names_of_ollama(files, tmp_path):
    fields = gguf.GGUFReader(files[0]).fields
    own = {key: field.contents() for key, field in fields.items() if key.startswith("gpt-oss.")}
    kept = {
        key.replace("gpt-oss", "gptoss"): value
        for key, value in own.items()
        if not key.endswith(("scaling.type", "yarn_truncate", "expert_feed_forward_length"))
    }
    renames = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}

    def rename(tensors):
        for old, new in renames.items():
            for name in list(tensors):
                tensors[name.replace(old, new)] = tensors.pop(name)

    metadata = dict.fromkeys(own) | kept | {"general.architecture": "gptoss"}
    ollama = rewrite(files[0], tmp_path / "ollama.gguf", metadata, rename)
    np.testing.assert_array_equal(logits(ollama), logits(files[0]))


@pytest.mark.slow
def test_llama4_with_the_keys_and_the_tower_of_ollama(files, tmp_path):
    config = json.loads((files[1].parent / "config.json").read_text())
    metadata = {
        "llama4.attention.chunk_size": config["attention_chunk_size"],
        "llama4.attention.rope_pattern": None,
        "llama4.use_qk_norm": False,
        "llama4.vision.block_count": 1,
    }
    tower = {"v.class_embedding": (np.ones(8, np.float32), gguf.GGMLQuantizationType.F32)}
    ollama = rewrite(files[1], tmp_path / "ollama.gguf", metadata, lambda own: own.update(tower))
    assert relative_error(logits(ollama), logits(files[1].parent)) < 2e-3
