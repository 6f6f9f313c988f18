import json
import os
import socket

import pytest
import torch

from tests.support.checkpoints import edit_json, edit_tensors, make_checkpoint
from tests.support.stored import answer, assert_refused
from tokenmill.loaders import digest, weights
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loading.checkpoints import open_model, read_checkpoint

NORM = "model.norm.weight"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_bad_files_are_named(tiny_copy, name):
    path = tiny_copy / name
    os.truncate(path, path.stat().st_size - 10)
    assert_refused(tiny_copy, f"{name} is (damaged|not valid JSON).*[Dd]ownload it again")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert_refused(tiny_copy, f"{name} is a Git LFS pointer.*git lfs pull")
    path.unlink()
    assert_refused(tiny_copy, f"{name} is missing")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda t: t.update(extra=torch.ones(1)), "unexpected tensor extra"),
        (lambda t: t.update({NORM: torch.ones(5)}), r"shape \(5,\), not \(72,\)"),
        (lambda t: t.update({NORM: torch.ones(72, dtype=torch.int8)}), "type i8"),
        (lambda t: t["lm_head.weight"][3].fill_(torch.nan), "is damaged.*lm_head.weight"),
    ],
)
def test_bad_tensors_are_named(tiny_copy, edit, message):
    edit_tensors(tiny_copy, edit)
    assert_refused(tiny_copy, message, quantization="q8")


def test_a_stray_bias_is_passed_over_only_if_it_is_zero(tiny, tiny_copy):
    edit_tensors(tiny_copy, lambda t: t.update({"model.norm.bias": torch.zeros(72).bfloat16()}))
    assert answer(tiny_copy) == answer(tiny)
    edit_tensors(tiny_copy, lambda t: t["model.norm.bias"][71].fill_(1e-3))
    assert_refused(tiny_copy, "unexpected tensor model.norm.bias")


def test_pickled_weights_are_never_read(tiny_copy):
    (tiny_copy / "model.safetensors").rename(tiny_copy / "pytorch_model.bin")
    assert_refused(tiny_copy, "pickled")


def test_a_models_own_code_is_never_imported(tiny, tiny_copy):
    (tiny_copy / "own.py").write_text("raise SystemExit('imported')")
    edit_json(tiny_copy / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    edit_json(tiny_copy / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert answer(tiny_copy) == answer(tiny)


def test_a_local_model_needs_no_network(tiny, monkeypatch):
    expected, attempts = answer(tiny), []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.chdir(tiny.parents[1])
    assert answer(f"{tiny.parent.name}/{tiny.name}") == expected  # It could be a hub name.
    assert attempts == []


@pytest.mark.parametrize(
    ("changes", "extra_length"),
    [
        ({"data_offsets": [2**63, 2**63 + 288]}, 0),
        ({"data_offsets": [-288, 0]}, 0),
        ({"shape": [2**62, 2**62, 72]}, 0),
        ({}, 2**63),
    ],
)
def test_declared_sizes_are_checked_against_the_file(tiny_copy, changes, extra_length):
    path = tiny_copy / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[NORM] |= changes
    text = json.dumps(header).encode()
    path.write_bytes((len(text) + extra_length).to_bytes(8, "little") + text + data[end:])
    assert_refused(tiny_copy, "model.safetensors is damaged")


@pytest.mark.parametrize("name", ["chat_template.jinja", "modules.json", "generation_config.json"])
def test_an_optional_file_whose_link_is_broken_is_missing(tiny_copy, name):
    (tiny_copy / name).unlink(missing_ok=True)
    (tiny_copy / name).symlink_to("removed")
    assert_refused(tiny_copy, f"{name} is missing")


def test_exactly_the_indexed_shards_are_loaded(tiny, tmp_path):
    make_checkpoint(tmp_path, shard_size="60KB")
    (tmp_path / "model.safetensors").write_text("stray")
    assert answer(tmp_path) == answer(tiny)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other"})
    assert_refused(tmp_path, "outside the model's folder")


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module._orig_mod."])
def test_a_compiled_model_loads(tiny, tiny_copy, wrapper):
    def wrap(tensors):
        for name in list(tensors):
            inner = name.replace("layers.1.", "layers.1._checkpoint_wrapped_module.")
            tensors[wrapper + inner] = tensors.pop(name)

    edit_tensors(tiny_copy, wrap)
    assert answer(tiny_copy) == answer(tiny)


@pytest.mark.parametrize("key", ["rotation", "is_marlin_format", "online_hadamard"])
def test_a_quantizations_further_step_is_refused_by_name(tiny_copy, key):
    settings = {"quant_method": "gptq", "damp_percent": 0.01, "true_sequential": True}
    edit_json(tiny_copy / "config.json", quantization_config=settings | {key: None})
    read_checkpoint(tiny_copy)
    edit_json(tiny_copy / "config.json", quantization_config=settings | {key: True})
    assert_refused(tiny_copy, f"{key} True is not supported")


def test_a_warm_start_does_not_compare_a_tied_head_again(tiny_copy, monkeypatch):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    monkeypatch.setattr(digest, "_SETTLED_AFTER_SECONDS", -1)
    assert "lm_head.weight" in open_model(str(tiny_copy)).plan.weights
    with monkeypatch.context() as patch:
        patch.setattr(StoredArray, "read", lambda *arguments: pytest.fail("a tensor was read"))
        assert "lm_head.weight" in open_model(str(tiny_copy)).plan.weights
    edit_tensors(tiny_copy, lambda t: t["lm_head.weight"].copy_(t["model.embed_tokens.weight"]))
    assert "lm_head.weight" not in open_model(str(tiny_copy)).plan.weights


def test_a_stored_head_wins_over_a_tie(tiny, tiny_copy, caplog):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    assert answer(tiny_copy) == answer(tiny)
    assert "lm_head.weight differs from the embedding" in caplog.text
    edit_tensors(tiny_copy, lambda t: t["lm_head.weight"].copy_(t["model.embed_tokens.weight"]))
    stored_twice = answer(tiny_copy)
    edit_tensors(tiny_copy, lambda t: t.pop("lm_head.weight"))
    assert answer(tiny_copy) == stored_twice


@pytest.mark.parametrize("quantization", [None, "q4"])
def test_slabs_may_cut_across_fused_tensors(tiny, tiny_copy, monkeypatch, quantization):
    expected = answer(tiny, quantization=quantization)
    edit_tensors(tiny_copy, lambda t: t.update({"model.rotary_emb.inv_freq": torch.ones(12)}))
    monkeypatch.setattr(weights, "_SLAB_VALUES", 1)
    assert answer(tiny_copy, quantization=quantization) == expected


def test_end_tokens_come_from_every_file(tiny_copy):
    edit_json(tiny_copy / "config.json", eos_token_id=7)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[8, 9])
    assert read_checkpoint(tiny_copy).vocabulary.end_tokens == {2, 7, 8, 9}


def test_a_stored_truncation_is_switched_off(tiny_copy):
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_json(tiny_copy / "tokenizer.json", truncation=truncation)
    assert len(read_checkpoint(tiny_copy).vocabulary.tokenizer.encode("x " * 50).ids) >= 50


def test_tokens_that_only_the_tokenizer_config_declares(tiny_copy):
    declared = {"400": {"content": "<|tool|>", "special": True}}
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=declared)
    assert read_checkpoint(tiny_copy).vocabulary.tokenizer.encode("<|tool|>").ids == [400]
