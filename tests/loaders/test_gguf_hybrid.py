"""GGUF files of recurrent models as they circulate: quantized, older, and from Ollama."""

import sys
from dataclasses import replace
from random import Random

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks import llama_cpp
from tests.parallel.test_sharding import run_tokens, sharded_logits
from tests.support.checkpoints import VOCABULARY, edit_json, quiet_engine
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.families import FAMILIES
from tests.support.gguf_files import rewrite
from tests.support.peers import llama_tool, run
from tests.support.rounding import bound_of_8_bit_activations
from tokenmill import ModelLoadError
from tokenmill.loading.checkpoints import open_model

pytestmark = pytest.mark.slow

F32 = gguf.GGMLQuantizationType.F32
TEXT = "It's a \\ \"path\",\n\tnaïve 日本語 and 'more' of the same path."
_QWEN = FAMILIES["qwen3_5"]
_K_QUANT_SIZES = {"hidden_size": 256, "intermediate_size": 256, "linear_num_value_heads": 8}
_K_QUANT_SIZES |= {"linear_num_key_heads": 4}
_K_QUANT_SIZES |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 64}
_RWKV7 = FAMILIES["rwkv7"]
MODELS = {
    "qwen35": replace(_QWEN, settings=_QWEN.settings | _K_QUANT_SIZES),
    "qwen35moe": FAMILIES["qwen3_5_moe as published"],
    "qwen3next": FAMILIES["qwen3_next as published"],
    "rwkv6": FAMILIES["rwkv6"],
    # llama.cpp's kernel and the epsilon of its group norm are made for heads of 64.
    "rwkv7": replace(_RWKV7, settings=_RWKV7.settings | {"hidden_size": 128, "head_dim": 64}),
}


def world_vocabulary():
    random, data = Random(0), TEXT.encode()
    cuts = (random.randrange(len(data)) for _ in range(VOCABULARY - 300))
    pieces = [data[start : start + random.randint(2, 5)] for start in cuts]
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces])
    return "".join(f"{n} {token!r} {len(token)}\n" for n, token in enumerate(tokens, 1))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folders = {name: entry.make(tmp_path_factory.mktemp(name)) for name, entry in MODELS.items()}
    for name, folder in folders.items():
        edit_json(folder / "config.json", **MODELS[name].gguf)
        if "rwkv" in name:
            (folder / "rwkv_vocab_v20230424.txt").write_text(world_vocabulary())
            (folder / "tokenizer.json").unlink()
            (folder / "tokenizer_config.json").unlink()
    run(
        sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), *folders.values()
    )
    return {name: folder / "model.gguf" for name, folder in folders.items()}


def logits(path, device="cpu"):
    return logits_in_chunks(load_executor(path, device), list(range(60)), [17])


def unmerge(tensors):
    """Until lately the converter kept these apart in dense models too."""
    (both, _), (gates, _) = (
        tensors.pop(f"blk.0.{name}.weight") for name in ("attn_qkv_gate", "ssm_beta_alpha")
    )
    parts = [*np.split(both, [len(both) - 1024]), *np.split(gates, 2)]
    for name, part in zip(("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"), parts, strict=True):
        tensors[f"blk.0.{name}.weight"] = part, F32


def test_k_quants_of_qwen35_keep_their_size(files, tmp_path):
    no_mtp = {"qwen35.block_count": 2, "qwen35.nextn_predict_layers": None}
    no_mtp |= {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}
    older = rewrite(files["qwen35"], tmp_path / "older.gguf", no_mtp, unmerge)
    np.testing.assert_array_equal(logits(older), logits(files["qwen35"]))
    quantized = tmp_path / "q4.gguf"
    llama_tool("llama-quantize", "--pure", files["qwen35"], quantized, "Q4_K_M", 1)

    def widen(tensors):
        tensors |= {name: (gguf.dequantize(*stored), F32) for name, stored in tensors.items()}

    expected = logits(rewrite(quantized, tmp_path / "wide.gguf", edit_tensors=widen), "reference")
    assert relative_error(logits(quantized, "reference"), expected) < 1e-4
    bound = bound_of_8_bit_activations(lambda: logits(quantized, "reference"), expected)
    assert relative_error(logits(quantized), expected) < bound
    model = open_model(str(quantized))
    (part,) = model.weights.parts("model.layers.0.linear_attn.out_proj.weight")
    assert part.format.name == "Q4_K"
    whole = run_tokens(load_executor(quantized))
    split, exchanges = sharded_logits(model.plan, model.weights, 2)
    assert relative_error(split, whole) < 0.05
    assert exchanges == 6  # The embedding, the head, and both blocks of each layer.


def test_qwen35_as_ollama_writes_it(files, tmp_path):
    keys = {
        "block_count": 2,
        "nextn_predict_layers": None,
        "attention.recurrent_layers": None,
        "attention.head_count_kv": [0, 2],
        "feed_forward_length": 0,
        **dict.fromkeys(("mrope_sections", "rope.mrope_section"), [2, 1, 1]),  # noqa: RUF024
        **dict.fromkeys(("rope.mrope_interleaved", "ssm.v_head_reordered"), True),
        **dict.fromkeys(("image_token_id", "vision_start_token_id", "vision.block_count"), 7),
    }

    def respell(tensors):
        tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
        tensors["v.pos_embed.weight"] = tensors["output_norm.weight"]
        for name in [name for name in tensors if name.startswith("blk.2.")]:
            tensors[name.replace("blk.2", "mtp.layers.0")] = tensors.pop(name)

    metadata = {f"qwen35moe.{key}": value for key, value in keys.items()}
    theirs = rewrite(files["qwen35moe"], tmp_path / "ollama.gguf", metadata, respell)
    np.testing.assert_array_equal(logits(theirs), logits(files["qwen35moe"]))


def test_qwen3next_with_its_projections_in_one_tensor(files, tmp_path):
    source = load_file(files["qwen3next"].with_suffix(".safetensors"))

    def fuse(tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        stored = source["model.layers.0.linear_attn.in_proj_qkvz.weight"]
        tensors["blk.0.ssm_in.weight"] = stored, F32
        parts = [tensors.pop(f"blk.1.attn_{letter}.weight")[0] for letter in "qkv"]
        tensors["blk.1.attn_qkv.weight"] = np.concatenate(parts), F32

    fused = rewrite(files["qwen3next"], tmp_path / "fused.gguf", edit_tensors=fuse)
    np.testing.assert_array_equal(logits(fused), logits(files["qwen3next"]))


def test_a_rate_of_decay_that_is_not_negative_is_refused(files, tmp_path):
    def negate(tensors):
        tensors["blk.0.ssm_a"] = -tensors["blk.0.ssm_a"][0], F32

    with pytest.raises(ModelLoadError, match="ssm_a holds values above zero"):
        logits(rewrite(files["qwen3next"], tmp_path / "bad.gguf", edit_tensors=negate))


def test_the_first_rwkv6_files(files, tmp_path):
    def part(tensors):
        for prefix in (f"blk.{index}.time_mix_lerp" for index in range(2)):
            blends, _ = tensors.pop(f"{prefix}_fused.weight")
            for letter, blend in zip("wkvrg", blends, strict=True):
                tensors[f"{prefix}_{letter}.weight"] = blend, F32

    metadata = {"tokenizer.chat_template": "rwkv-world"}
    older = rewrite(files["rwkv6"], tmp_path / "older.gguf", metadata, part)
    np.testing.assert_array_equal(logits(older), logits(files["rwkv6"]))
    with quiet_engine(older) as engine:
        prompt = engine.conv_template.encode([{"role": "user", "content": "Hi"}])
        assert engine.tokenizer.decode(prompt) == "User: Hi\n\nAssistant:"


def test_rwkv7_and_its_tokenizer_agree_with_llama_cpp(files, tmp_path):
    options = ("--no-escape", "--save-logits", "--logits-output-dir", tmp_path, "-c", 128, "-t", 1)
    llama_tool("llama-debug", "-m", files["rwkv7"], "-p", TEXT, *options)
    tokens = np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32).tolist()
    with quiet_engine(files["rwkv7"]) as engine:
        assert engine.tokenizer.encode(TEXT) == tokens
        assert engine.tokenizer.decode(tokens) == TEXT
    expected = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    last_row = logits_in_chunks(load_executor(files["rwkv7"]), tokens)[-1:]
    assert relative_error(last_row, expected[None]) < 2e-3
