"""Files from llama.cpp's own converter and quantizer."""

import os
import shutil
import struct

import gguf
import numpy as np
import pytest
import sentencepiece
import transformers

from tests.support.checkpoints import HELLO, WIDE, make_checkpoint, quiet_engine
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.gguf_files import package_weights, rewrite
from tests.support.peers import convert_with_llama_cpp, llama_tool
from tests.support.stored import (
    MULTILINGUAL,
    answer,
    assert_refused,
    loaded_weights,
)
from tests.support.tokenizers import with_sentence_piece
from tokenmill.loading.checkpoints import read_checkpoint

KIND = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def smol_gguf(smol_folder, tmp_path_factory):
    return convert_with_llama_cpp(
        smol_folder, tmp_path_factory.mktemp("smol") / "bf16.gguf", "bf16"
    )


def assert_same_logits(path, source):
    own, expected = (logits_in_chunks(load_executor(p), list(range(300))) for p in (path, source))
    assert relative_error(own, expected) < 1e-3


def test_logits_equal_the_sources(floats, source):
    assert_same_logits(floats, source)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("qwen2", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}),
        pytest.param("qwen3", {"rope_type": "linear", "factor": 2.0}, marks=pytest.mark.slow),
    ],
)
def test_other_families(tmp_path, family, rope):
    options = WIDE | {"rope_parameters": rope | {"rope_theta": 900.0}, "tie_word_embeddings": True}
    folder = with_sentence_piece(make_checkpoint(tmp_path / "source", family, **options))
    assert_same_logits(convert_with_llama_cpp(folder, tmp_path / "model.gguf", "f32"), folder)


def test_split_files(floats, tmp_path):
    llama_tool("llama-gguf-split", "--split-max-tensors", 8, floats, tmp_path / "model")
    first, second, third = sorted(tmp_path.iterdir())
    assert answer(tmp_path) == answer(third) == answer(floats)
    second.rename(tmp_path / "renamed.gguf")
    assert_refused(first, f"{second.name} is missing")
    assert_refused(tmp_path / "renamed.gguf", "is part 2 of 3, which its name does not say")


def test_sentence_piece_ids_equal_the_librarys(floats, source):
    library = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    random = np.random.default_rng(0)
    texts = [
        MULTILINGUAL,
        " a",
        *("".join(random.choice(list("the  quick\n好é"), 30)) for _ in range(200)),
    ]
    for path in (floats, source):
        tokenizer = read_checkpoint(path).vocabulary.tokenizer
        for text in texts:
            tokens = tokenizer.encode(text).ids
            assert tokens == library.encode(text, add_bos=True)
            assert tokenizer.decode(tokens) == text


@pytest.mark.slow
def test_smol_equals_its_source(smol_gguf, smol, smol_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    options = {"messages": HELLO, "temperature": 0, "max_tokens": 40}
    with quiet_engine(smol_gguf) as engine:
        for text in (MULTILINGUAL, "<|im_start|>a <|im_end|> 12"):
            assert engine.tokenizer.encode(text) == tokenizer.encode(text)
        assert engine.max_input_sequence_length == smol.max_input_sequence_length
        own, expected = (e.chat.completions.create(**options).choices for e in (engine, smol))
    assert own == expected
    assert own[0].finish_reason == "stop"


@pytest.mark.slow
def test_smol_as_q4_k_m(smol_gguf, smol_folder, tmp_path):
    path = tmp_path / "model.gguf"
    llama_tool("llama-quantize", smol_gguf, path, "Q4_K_M")
    own = loaded_weights(path)
    expected, types = package_weights(path, own)
    assert types == {"F32", "Q4_K", "Q5_0", "Q6_K", "Q8_0"}
    assert all(np.array_equal(own[name], values) for name, values in expected.items())
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with quiet_engine(path) as engine:
        reply = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content


def test_settings_come_from_the_file(floats, tmp_path):
    metadata = {
        "llama.context_length": 77,
        "general.sampling.top_p": 0.7,
        "tokenizer.ggml.eot_token_id": 9,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": "{{ messages[0].content }}{{ eos_token }}",
    }
    path = rewrite(floats, tmp_path / "blob", metadata)
    checkpoint = read_checkpoint(path)
    assert (checkpoint.generation_config, checkpoint.vocabulary.end_tokens) == (
        {"top_p": 0.7},
        {2, 9},
    )
    with quiet_engine(path) as engine:
        assert engine.max_input_sequence_length == 77
        assert engine.conv_template.encode(HELLO) == [*engine.tokenizer.encode("Hello"), 2]


def change(name, edit):
    return lambda tensors: tensors.update(
        {name: (edit(tensors["output_norm.weight"][0]), KIND.F32)}
    )


@pytest.mark.parametrize(
    ("metadata", "edit", "message"),
    [
        ({"general.architecture": "mamba"}, None, "architecture 'mamba'"),
        ({"tokenmill.format_version": 3}, None, "format_version 3, and this tokenmill reads 2"),
        ({"llama.attention.causal": False}, None, "sets llama.attention.causal"),
        ({"llama.block_count": None}, None, "it has no llama.block_count"),
        ({"llama.block_count": 10**9}, None, "the limit is"),
        ({"llama.rope.dimension_count": 33}, None, "rotated in pairs"),
        (
            {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"},
            None,
            "unknown pre-tokenizer 'new'",
        ),
        ({"tokenizer.ggml.scores": [1.0]}, None, "scores is not a list of"),
        ({}, lambda t: t.pop("blk.1.ffn_up.weight"), "lacks the tensor blk.1.ffn_up.weight"),
        ({}, change("output_norm.weight", lambda norm: norm[:5]), r"shape \(5,\), not \(256,\)"),
        ({}, change("extra", lambda norm: norm), "unexpected tensor extra"),
    ],
)
def test_bad_content_is_named(floats, tmp_path, metadata, edit, message):
    assert_refused(
        rewrite(floats, tmp_path / "model.gguf", metadata, edit), f"model.gguf.*{message}"
    )


def test_bad_files_are_named(floats, tmp_path):
    path = shutil.copy(floats, tmp_path / "model.gguf")
    for size, problem in ((path.stat().st_size - 40, "lies beyond its end"), (3000, "header")):
        os.truncate(path, size)
        assert_refused(path, f"model.gguf is damaged or cut short .*{problem}.*Download it again")
    for content, problem in (
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), "is damaged"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "is a GGUF file big-endian"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"", "is not a GGUF file"),
    ):
        path.write_bytes(content)
        assert_refused(path, f"model.gguf {problem}")
