import json
import os

import pytest
import torch

from tests.support.checkpoints import edit_json, edit_tensors, make_checkpoint
from tests.support.stored import answer, assert_refused
from tokenmill.loaders import weights
from tokenmill.loaders.recognize import read_checkpoint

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


def test_pickled_weights_are_never_read(tiny_copy):
    (tiny_copy / "model.safetensors").rename(tiny_copy / "pytorch_model.bin")
    assert_refused(tiny_copy, "pickled")


def test_exactly_the_indexed_shards_are_loaded(tiny, tmp_path):
    make_checkpoint(tmp_path, shard_size="60KB")
    (tmp_path / "model.safetensors").write_text("stray")
    assert answer(tmp_path) == answer(tiny)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other"})
    assert_refused(tmp_path, "outside the model's folder")


def test_a_tied_head_may_be_stored_again_but_must_be_equal(tiny_copy):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    assert_refused(tiny_copy, "values differ")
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tiny, tiny_copy, encoding):
    template = json.loads((tiny / "tokenizer_config.json").read_text())["chat_template"]
    (tiny_copy / "chat_template.jinja").write_text(template)
    edit_json(tiny_copy / "tokenizer_config.json", chat_template="outdated")
    for path in [*tiny_copy.glob("*.json"), tiny_copy / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert answer(tiny_copy) == answer(tiny)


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
