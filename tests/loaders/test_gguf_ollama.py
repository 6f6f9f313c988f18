"""Files that llama.cpp's converter made, changed to the spelling of those in Ollama's library."""

import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from benchmarks import llama_cpp
from tests.loaders.test_gguf_tokenizers import cases, encode, metadata_of, source
from tests.support.checkpoints import edit_json
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.families import FAMILIES
from tests.support.gguf_files import rewrite
from tests.support.peers import run
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.ollama import in_usual_spelling
from tokenmill.loaders.gguf.vocabulary import read_vocabulary
from tokenmill.loading.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow

YARN_FACTOR = float(1 + 0.1 * np.log(16))
# By entry: renamed parts of keys and tensor names, and further keys.
SPELLINGS = {
    "llama": (
        {"attention.key_length": "attention.head_dim"},
        {"llama.rope.dimension_count": 8},
    ),
    "gemma3": (
        {"rope.freq_base_swa": "rope.local.freq_base"},
        {"gemma3.rope.global.freq_base": 1e6, "gemma3.final_logit_softcapping": 1.0},
    ),
    "glm4_moe_lite": ({"deepseek2": "glm4moelite"}, {"general.architecture": "glm4moelite"}),
    "lfm2": ({"token_embd_norm": "output_norm"}, {"lfm2.feed_forward_length": 12288}),
    "nemotron_h_moe": (
        {"latent_down": "latent_in", "latent_up": "latent_out", "_h_moe": "_h_omni"},
        {"general.architecture": "nemotron_h_omni", "nemotron_h_omni.moe_latent_size": None},
    ),
    "qwen3_5_moe as published": (
        {"ssm_dt.bias": "ssm_dt"},
        {"qwen35moe.feed_forward_length": 0, "qwen35moe.ssm.v_head_reordered": True},
    ),
    "gemma4 moe": ({"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}),
    "ministral3": (
        {
            "yarn_log_multiplier": "mscale_all_dim",
            "attention.temperature_scale": "rope.scaling_beta",
        },
        {"mistral3.rope.scaling.mscale": 1.0, "mistral3.image_token_index": 10},
    ),
    "olmo3": (
        {"olmo2": "olmo3"},
        {"general.architecture": "olmo3", "olmo3.rope.scaling.attn_factor": YARN_FACTOR},
    ),
    "laguna": (
        {
            "attn_gate": "attn_g",
            "rope.freq_base_swa": "rope.swa.freq_base",
            "rope.dimension_count_swa": "rope.swa.dimension_count",
        },
        {
            "laguna.attention.sink_enabled": False,
            "laguna.attention.qk_norm": True,
            "laguna.attention.layer_types": [0, 1],
            "laguna.rope.scaling.attn_factor": YARN_FACTOR,
            "laguna.rope.swa.scaling.type": "linear",
            "laguna.rope.swa.scaling.factor": 1.0,
        },
    ),
}


@pytest.fixture(scope="module")
def files(family_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("ollama")
    for name in SPELLINGS:
        folder = shutil.copytree(family_folder(name), root / name)
        edit_json(folder / "config.json", **FAMILIES[name].gguf)
    run(sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), *root.iterdir())
    return {name: root / name / "model.gguf" for name in SPELLINGS}


def logits(path):
    return logits_in_chunks(load_executor(path), list(range(60)))


def add_tower(tensors):
    tensors["v.patch_embd.weight"] = np.ones(8, np.float32), gguf.GGMLQuantizationType.F32


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_spelling_changes_no_logit(files, tmp_path, name):
    (renames, keys), reader = SPELLINGS[name], gguf.GGUFReader(files[name])
    metadata, tensor_names = {}, {}
    for usual, theirs in renames.items():
        own_keys = [key for key in reader.fields if usual in key]
        own_tensors = [tensor.name for tensor in reader.tensors if usual in tensor.name]
        assert own_keys or own_tensors, usual
        for key in own_keys:
            metadata |= {key: None, key.replace(usual, theirs): reader.fields[key].contents()}
        tensor_names |= {tensor: tensor.replace(usual, theirs) for tensor in own_tensors}

    if name == "glm4_moe_lite":
        for key in ("glm4moelite.attention.key_length", "glm4moelite.attention.value_length"):
            metadata |= {key: metadata[f"{key}_mla"], f"{key}_mla": metadata[key]}

    def rename(tensors):
        tensors.update({new: tensors.pop(old) for old, new in tensor_names.items()})
        tensors["mtp.norm.weight"] = np.ones(8, np.float32), gguf.GGMLQuantizationType.F32

    respelled = rewrite(files[name], tmp_path / "ollama.gguf", metadata | keys, rename)
    assert relative_error(logits(respelled), logits(files[name])) < 1e-3


def test_gemma3_with_a_tower_has_the_rope_scaling_that_the_file_leaves_out(files, tmp_path):
    scaling = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    with_a_full_layer = {"gemma3.attention.sliding_window_pattern": [True, False]}
    plain = rewrite(files["gemma3"], tmp_path / "plain.gguf", with_a_full_layer)
    stated = rewrite(plain, tmp_path / "stated.gguf", scaling)
    implied = rewrite(plain, tmp_path / "implied.gguf", edit_tensors=add_tower)
    np.testing.assert_array_equal(logits(implied), logits(stated))
    assert relative_error(logits(implied), logits(plain)) > 0.02


def test_two_spellings_that_disagree_are_refused(files, tmp_path):
    both = rewrite(files["laguna"], tmp_path / "both.gguf", {"laguna.rope.swa.freq_base": 77.0})
    with pytest.raises(ModelLoadError, match=r"rope\.swa\.freq_base"):
        read_checkpoint(both)


@pytest.mark.parametrize("key", ["attention.head_count_kv", "feed_forward_length"])
def test_an_array_with_too_few_layers_is_refused(files, tmp_path, key):
    path = rewrite(files["gemma4 moe"], tmp_path / "short.gguf", {f"gemma4.{key}": [2]})
    with pytest.raises(ModelLoadError, match=f"{key} must have 2 entries"):
        read_checkpoint(path)


def test_gemma4s_tokenizer_is_not_taken_for_sentence_piece():
    metadata = metadata_of("gemma-4")
    metadata.values["tokenizer.ggml.model"] = "llama"
    tokenizer = read_vocabulary(in_usual_spelling(metadata)[0]).tokenizer
    lines = source("models/ggml-vocab-gemma-4.gguf.out").read_text().splitlines()
    for text, line in zip(cases("gemma-4"), lines, strict=True):
        assert encode(tokenizer, text) == list(map(int, line.split())), text


def test_suppressed_tokens_are_read(files, tmp_path):
    listed = {"tokenizer.ggml.suppress_tokens": [7, 9]}
    path = rewrite(files["gemma4 moe"], tmp_path / "suppressing.gguf", listed)
    assert read_checkpoint(path).generation_config["suppress_tokens"] == [7, 9]


def test_listed_end_tokens_end_a_reply():
    metadata = metadata_of("qwen2")
    metadata.values["tokenizer.ggml.eos_token_ids"] = [7, 9]
    assert {7, 9} <= read_vocabulary(metadata).end_tokens


def test_llama3_needs_no_name_for_its_pre_tokenizer():
    metadata = metadata_of("llama-bpe")
    del metadata.values["tokenizer.ggml.pre"]
    tokenizer = read_vocabulary(metadata).tokenizer
    lines = source("models/ggml-vocab-llama-bpe.gguf.out").read_text().splitlines()
    for text, line in zip(cases("llama-bpe"), lines, strict=True):
        assert encode(tokenizer, text) == list(map(int, line.split())), text


def test_a_character_map_in_base64_is_decoded():
    key = "tokenizer.ggml.precompiled_charsmap"
    metadata = Metadata(Path("model.gguf"), {"general.architecture": "bert", key: list("AP8H")})
    assert in_usual_spelling(metadata)[0].values[key] == [0, 255, 7]
    metadata.values[key].append("?")
    with pytest.raises(ModelLoadError, match="Base64"):
        in_usual_spelling(metadata)
