import json
import re
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from tests.support.checkpoints import WIDE, edit_json, edit_tensors, make_checkpoint, quiet_engine
from tests.support.commands import tokenmill
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.gguf_files import package_weights
from tests.support.mlc import CHATML, to_mlc
from tests.support.peers import llama_tool
from tests.support.stored import (
    MULTILINGUAL,
    answer,
    assert_refused,
    assert_same_weights,
    loaded_weights,
)
from tests.support.tokenizers import byte_fallback
from tokenmill import ConfigError, ModelLoadError
from tokenmill.loading.checkpoints import open_model, read_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def convert(source, folder, quantization, *flags):
    tokenmill("convert", source, "-q", quantization, "-o", folder / "model.gguf", *flags)
    return folder / "model.gguf"


def measure(model, *flags):
    return json.loads(tokenmill("eval", model, *flags, "--json"))


@pytest.mark.parametrize(
    ("quantization", "kind"),
    [
        ("q4", "Q4_0"),
        ("q5", "Q5_0"),
        ("q6", "Q6_K"),
        ("q8", "Q8_0"),
        ("q0f16", "F16"),
        ("bf16", "BF16"),
    ],
)
def test_the_file_holds_what_quantizing_at_load_gives(wide, tmp_path, quantization, kind):
    expected = loaded_weights(wide, quantization)
    path = convert(wide, tmp_path, quantization)
    weights, kinds = package_weights(path, expected)
    assert kinds == {"F32", kind}
    assert_same_weights(weights, expected)
    assert answer(path)[0].message == answer(wide, quantization=quantization)[0].message


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}),
        ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_families_and_rope_survive(tmp_path, caplog, family, options):
    source = make_checkpoint(tmp_path / "source", family, **options)
    paths = convert(source, tmp_path, "f32"), source
    assert "Only tokenmill" not in caplog.text
    assert (
        relative_error(*(logits_in_chunks(load_executor(p), list(range(400))) for p in paths))
        < 2e-3
    )


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe", "smollm3"])
def test_experts_and_a_familys_own_settings_survive(family_folder, tmp_path, caplog, name):
    paths = convert(family_folder(name), tmp_path, "f32"), family_folder(name)
    assert "Only tokenmill" not in caplog.text
    converted, source = (logits_in_chunks(load_executor(path), list(range(40))) for path in paths)
    assert relative_error(converted, source) < 2e-3


def test_what_gguf_cannot_hold_is_said(tiny_copy, tmp_path, caplog):
    convert(tiny_copy, tmp_path, "q6")
    assert "rows of 72 weights as q6, so those are written as f16" in caplog.text
    assert "Only tokenmill" not in caplog.text


def test_the_vocabulary_and_the_defaults_survive(tiny_copy, tmp_path):
    byte_fallback().save(str(tiny_copy / "tokenizer.json"))
    template = CHATML | {
        "system_prefix_token_ids": [1],
        "stop_str": ["END"],
        "stop_token_ids": [2, 5, 6, 7],
    }
    to_mlc(tiny_copy, tmp_path / "mlc", "q0f16", conv_template=template, frequency_penalty=0.5)
    source, own = map(
        read_checkpoint, (tmp_path / "mlc", convert(tmp_path / "mlc", tmp_path, "f16"))
    )
    assert own.generation_config == source.generation_config
    assert own.vocabulary.tokenizer.to_str() == source.vocabulary.tokenizer.to_str()
    for name in ("chat_templates", "end_tokens", "end_strings", "chat_prefix"):
        assert getattr(own.vocabulary, name) == getattr(source.vocabulary, name)
    llama_tool("llama-tokenize", "-m", tmp_path / "model.gguf", "-p", "Hello")


KILLED_WHILE_WRITING = """
import os, signal
from tokenmill.cli.main import main
from tokenmill.loaders.gguf import writer
writer._encode = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def test_the_next_conversion_removes_what_a_killed_one_left(tiny, tmp_path):
    arguments = ["convert", tiny, "--output", tmp_path / "model.gguf", "--quantization", "q8"]
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, *arguments])
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    (tmp_path / "film.partial").touch()
    tokenmill(*arguments)
    modes = {path.name: path.stat().st_mode for path in tmp_path.iterdir()}
    assert modes.keys() == {"model.gguf", "film.partial"}
    assert modes["model.gguf"] == modes["film.partial"]


def test_nothing_is_lost_to_a_failure(tiny_copy, tmp_path):
    path = convert(tiny_copy, tmp_path / "out", "q8")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="exists. --force replaces it"):
        convert(tiny_copy, tmp_path / "out", "q4")
    edit_tensors(tiny_copy, lambda tensors: tensors["lm_head.weight"][3].fill_(np.nan))
    with pytest.raises(ModelLoadError, match="lm_head.weight"):
        convert(tiny_copy, tmp_path / "out", "q4", "--force")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["q3f16_1"], "GGUF cannot hold q3f16_1"),
        (["q7"], "quantization must be"),
        (["f16", "--calibration", "a.txt"], "--calibration has no effect"),
        (["q4", "--calibration", "missing.txt"], "missing.txt is not a file"),
    ],
)
def test_bad_arguments(tiny, tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        convert(tiny, tmp_path, *flags)


def test_calibration_spares_the_inputs_that_are_large(tmp_path, prose):
    source = make_checkpoint(tmp_path / "source", **WIDE)
    edit_tensors(
        source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][::32].mul_(20)
    )
    name = "model.layers.0.mlp.down_proj.weight"
    exact = loaded_weights(source)[name]
    plain = loaded_weights(convert(source, tmp_path / "plain", "q4"))[name]
    calibrated = loaded_weights(
        convert(source, tmp_path / "calibrated", "q4", "--calibration", prose)
    )[name]
    assert (
        np.square(calibrated - exact)[:, ::32].mean()
        < 0.3 * np.square(plain - exact)[:, ::32].mean()
    )


@pytest.mark.slow
def test_llama_cpp_reads_calibrated_experts_as_we_do(tmp_path, prose):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "attention_multiplier": 0.1}
    source = make_checkpoint(tmp_path / "source", "granitemoe", **WIDE | experts)
    plain = loaded_weights(convert(source, tmp_path / "plain", "q5"))
    path = convert(source, tmp_path, "q5", "--calibration", prose)
    calibrated = loaded_weights(path)
    for layer in ("gate_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.3.{layer}.weight"
        assert not np.array_equal(calibrated[name], plain[name])
    output = llama_tool("llama-perplexity", "-m", path, "-f", prose, "-c", 256, "--chunks", 2)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1])
    own = measure(path, prose, "--context", 256, "--windows", 2)["perplexity"]
    assert own == pytest.approx(theirs, rel=0.005)


@pytest.mark.slow
def test_llama_cpp_reads_a_converted_model_as_we_do(smol_folder, tmp_path, prose):
    path = convert(smol_folder, tmp_path, "q5")
    output = llama_tool("llama-perplexity", "-m", path, "-f", prose, "-c", 256, "--chunks", 2)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1])
    assert measure(path, prose, "--context", 256, "--windows", 2)["perplexity"] == pytest.approx(
        theirs, rel=0.02
    )

    (tmp_path / "text").write_bytes(MULTILINGUAL.encode())
    output = llama_tool(
        "llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--log-disable"
    )
    with quiet_engine(path) as engine:
        assert json.loads(re.search(r"\[[\d, ]+\]", output)[0]) == engine.tokenizer.encode(
            MULTILINGUAL
        )
    assert b"tokenizer.huggingface.json" not in path.read_bytes()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 0.5}}),
    ],
)
def test_what_llama_cpp_would_run_differently_takes_our_own_layout(
    family_folder, tmp_path, caplog, name, changes
):
    folder = shutil.copytree(family_folder(name), tmp_path / "source")
    edit_json(folder / "config.json", **changes)
    path = convert(folder, tmp_path, "q8")
    assert "Only tokenmill will open this file" in caplog.text
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == "tokenmill"
    assert open_model(str(path)).plan == open_model(str(folder)).plan


def test_our_own_layout_holds_what_quantizing_at_load_gives(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    source = make_checkpoint(tmp_path / "source", "qwen3_moe", **WIDE | experts)
    path = convert(source, tmp_path, "q4")
    assert b"tokenmill.model" in path.read_bytes()
    assert_same_weights(loaded_weights(path), loaded_weights(source, "q4"))
    assert answer(path) == answer(source, quantization="q4")


def test_damaged_settings_of_our_own_layout(family_folder, tmp_path):
    path = convert(family_folder("gemma"), tmp_path, "f16")
    path.write_bytes(path.read_bytes().replace(b'"end_tokens"', b'"end_tokenz"'))
    assert_refused(path, "tokenmill.model does not describe a model")


def test_only_a_decoder_is_calibrated(family_folder, tmp_path, prose):
    with pytest.raises(ConfigError, match="--calibration needs a decoder"):
        convert(family_folder("bert"), tmp_path, "q8", "--calibration", prose)


def test_bad_sampling_defaults_are_refused(tiny_copy, tmp_path):
    edit_json(tiny_copy / "generation_config.json", temperature="0.7")
    with pytest.raises(ModelLoadError, match="generation_config.json: temperature"):
        tokenmill("convert", tiny_copy, "-q", "q8", "-o", tmp_path / "a.gguf")
