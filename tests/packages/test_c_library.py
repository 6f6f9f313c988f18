"""The C library against the Python engine, on packages of tiny random models."""

import ctypes
import json
import shutil

import numpy as np
import pytest

from tests.support.c_library import LibraryError, Model, call, library, token_list
from tests.support.checkpoints import VOCABULARY, edit_json, quiet_engine
from tests.support.executors import load_executor, logits_in_chunks
from tests.support.families import FAMILIES
from tests.support.sentence_modules import save_sentence_model
from tokenmill.backends.cpu.records import HEADER, seal
from tokenmill.backends.cpu.state import fastest_cache_format
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loading.checkpoints import open_model

TOKENS = np.random.default_rng(0).integers(3, 256, 150).tolist()
PROMPT = TOKENS[:20]
# One of each kind of state, experts, an encoder and a model with a vision tower.
QUICK = ("llama", "gemma3", "qwen3_next", "qwen3_vl", "bert", "qwen3 embedder")


def own_logits(folder, tokens, quantization=None, cache=None):
    cache = cache or fastest_cache_format(quantization is not None)
    return logits_in_chunks(load_executor(folder, "cpu", quantization, 1, cache=cache), tokens)


@pytest.mark.parametrize(
    "family",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_a_family_gives_the_engines_results_or_is_refused_by_name(
    family, family_folder, package_of
):
    folder = family_folder(family)
    opened = open_model(str(folder))
    if opened.plan.task not in ("generate", "embed") or opened.plan.source is not None:
        with pytest.raises(ModelLoadError, match=opened.checkpoint.config["model_type"]):
            package_of(folder)
        return
    package = package_of(folder, "-q", "q8")
    with Model(package, chunk_tokens=24, threads=2) as model:
        if opened.plan.task == "embed":
            assert_embeds_as_the_engine(model, package, folder, "q8")
            return
        tokens = TOKENS[: model.info.context_tokens]
        expected, middle = own_logits(folder, tokens, "q8"), len(tokens) - 5
        model.feed(tokens[::-1])
        model.reset()
        np.testing.assert_array_equal(model.feed(tokens[:middle]), expected[middle - 1])
        for place in range(middle, len(tokens)):
            np.testing.assert_array_equal(model.feed([tokens[place]]), expected[place])


def assert_embeds_as_the_engine(model, package, folder, quantization=None):
    text = "A text to embed."
    own = json.loads((package / "tokenmill-package.json").read_text())["embedding"]
    with quiet_engine(folder, device="cpu", quantization=quantization, threads=1) as engine:
        (expected,) = engine.embeddings.create(input=text).data
        tokens = engine.tokenizer.encode(text, add_special_tokens=False)
    model.embed(TOKENS[:40])
    vector = model.embed([*own["opening_tokens"], *tokens, *own["closing_tokens"]])
    np.testing.assert_allclose(vector, expected.embedding, rtol=1e-6)


def test_a_sentence_model_is_pooled_projected_and_normalized(family_folder, package_of, tmp_path):
    source = shutil.copytree(family_folder("bert"), tmp_path / "source")
    save_sentence_model(source, folder := tmp_path / "model", "mean", (96, 40))
    with Model(package := package_of(folder)) as model:
        assert model.info.embedding_size == 40
        assert_embeds_as_the_engine(model, package, folder)
        with pytest.raises(LibraryError, match="BAD_ARGUMENT: This model embeds"):
            model.feed([5])


@pytest.mark.parametrize("cache", ["q8", "q4"])
def test_the_cache_has_the_format_that_was_asked_for(tiny, package_of, cache):
    with Model(package_of(tiny, "--kv-cache-dtype", cache)) as model:
        np.testing.assert_array_equal(model.feed(TOKENS), own_logits(tiny, TOKENS, None, cache)[-1])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1.5, "seed": 2**63 + 5},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "typical_p": 0.7},
        {"top_k": 3, "repetition_penalty": 1.5, "frequency_penalty": -1, "presence_penalty": -0.5},
        {"top_k": 3, "frequency_penalty": -2, "repeat_last_n": 7},
        {"logit_bias": {70: 6.0, 71: 5.5}, "presence_penalty": 1},
    ],
    ids=str,
)
def test_sampling_gives_the_engines_text(tiny, package_of, options):
    options = {"seed": 3} | options
    with quiet_engine(tiny, device="cpu", threads=1) as engine, Model(package_of(tiny)) as model:
        reply = engine.completions.create(prompt=PROMPT, max_tokens=30, ignore_eos=True, **options)
        tokens = model.generate(PROMPT, 30, **options)
        assert b"".join(map(model.text, tokens)).decode(errors="replace") == reply.choices[0].text

        model.reset()
        history, token = PROMPT + tokens[:-1], ctypes.c_int32()
        logits = model.feed(history).ctypes.data_as(ctypes.c_void_p)
        rest = ctypes.c_size_t(29), ctypes.byref(model.sampling(**options)), ctypes.byref(token)
        call("sample_logits", logits, VOCABULARY, *token_list(history), *rest)
        assert token.value == tokens[-1]


def test_the_generation_config_gives_the_defaults_and_bans(tiny, tiny_copy, package_of):
    with Model(package_of(tiny)) as model:
        (likeliest,) = model.generate(PROMPT, 1, temperature=0)
    settings = {"do_sample": False, "top_k": 7, "suppress_tokens": [likeliest]}
    edit_json(tiny_copy / "generation_config.json", **settings)
    with Model(package_of(tiny_copy)) as model:
        assert (model.info.sampling.temperature, model.info.sampling.top_k) == (0, 7)
        second = np.argsort(model.feed(PROMPT))[-2]
        assert model.sample() == second
        assert [library().tokenmill_is_end_token(model.handle, token) for token in (1, 2)] == [0, 1]


@pytest.mark.parametrize("sinks", [None, 0, 20], ids=["full", "window", "sinks"])
def test_a_kept_prefix_gives_the_bits_of_a_fresh_start(tiny, package_of, sinks):
    flags = () if sinks is None else ("--sliding-window-size", 40, "--attention-sink-size", sinks)
    package, random = package_of(tiny, *flags), np.random.default_rng(1)
    with Model(package, chunk_tokens=16) as model, Model(package, chunk_tokens=1024) as fresh:
        prompt, reused = [], 0
        for _ in range(40):
            common = max(0, len(prompt) - random.integers(0, 50))
            new = random.integers(3, VOCABULARY, random.integers(1, 70)).tolist()
            prompt = prompt[:common] + new
            kept = model.keep_prefix(prompt)
            assert kept >= common or (sinks is not None and kept == 0)
            reused += kept > 100
            fresh.reset()
            np.testing.assert_array_equal(model.feed(prompt[kept:]), fresh.feed(prompt))
        assert reused > 5


def test_recurrent_state_is_kept_only_by_a_prompt_that_continues_it(family_folder, package_of):
    with Model(package_of(family_folder("qwen3_next"), "-q", "q8")) as model:
        expected = model.feed(TOKENS[:30])
        assert model.keep_prefix(TOKENS[:30]) == 0
        model.feed(TOKENS[:20])
        assert model.keep_prefix(TOKENS[:30]) == 20
        np.testing.assert_array_equal(model.feed(TOKENS[20:30]), expected)


def test_shards_come_from_memory_in_any_order(tiny, tmp_path, package_of, monkeypatch):
    monkeypatch.setattr("tokenmill.workbench.packaging.folder.SHARD_BYTES", 100_004)
    package = package_of(tiny, "--prefill-chunk-size", 64)
    shards = [path.read_bytes() for path in sorted(package.glob("weights-*"))]
    with Model((package / "model.bin").read_bytes()) as model:
        assert model.info.shards == len(shards) > 3
        with pytest.raises(LibraryError, match=r"BAD_PACKAGE: weights-00001\.bin is damaged"):
            model.write_shard(1, shards[0])
        for index in reversed(range(len(shards))):
            with pytest.raises(LibraryError, match=f"{index + 1} of the shards are not committed"):
                model.feed(PROMPT)
            model.write_shard(index, shards[index])
        np.testing.assert_array_equal(model.feed(PROMPT), own_logits(tiny, PROMPT)[-1])


def test_a_refused_call_leaves_the_sequence_as_it_was(tiny, package_of):
    with Model(package_of(tiny), context_tokens=24) as model:
        with pytest.raises(LibraryError, match="BAD_ARGUMENT: There are no logits"):
            model.sample()
        model.feed(PROMPT[:-1])
        refusals = {
            "CONTEXT_FULL: 25 tokens do not fit the context of 24": lambda: model.feed([5] * 6),
            "BAD_ARGUMENT: The token id 420": lambda: model.feed([5, VOCABULARY]),
            "BAD_ARGUMENT: The token id -1": lambda: model.sample(logit_bias={-1: 1}),
            "BAD_ARGUMENT: .*top_p must be": lambda: model.sample(top_p=np.nan),
            "BAD_ARGUMENT: This model generates": lambda: model.embed(PROMPT),
            "BAD_ARGUMENT: tokens is null": lambda: call(
                "feed", model.handle, None, ctypes.c_size_t(1)
            ),
        }
        for message, refused in refusals.items():
            with pytest.raises(LibraryError, match=message):
                refused()
        np.testing.assert_array_equal(model.feed(PROMPT[-1:]), own_logits(tiny, PROMPT)[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_tokens": 1025}, "BAD_ARGUMENT: context_tokens may be up to 1024"),
        ({"instruction_set": b"mmx"}, "BAD_ARGUMENT: .*'mmx'"),
        ({"threads": -1}, "BAD_ARGUMENT: threads"),
        ({"memory_limit_mib": 1}, "OUT_OF_MEMORY: .*limit of 1 MiB"),
    ],
)
def test_options_that_cannot_be_met(tiny, package_of, options, message):
    with pytest.raises(LibraryError, match=message):
        Model(package_of(tiny), **options)


def flipped(content):
    return content[:100] + bytes([content[100] ^ 1]) + content[101:]


def raised(field):
    """Raises a version in the first record from 1 to 2, under a sound checksum."""
    prefix = field + b"q\1\0\0\0"
    return lambda content: seal([content[HEADER.size :].replace(prefix + b"\1", prefix + b"\2", 1)])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights-00000.bin", None, r"CANNOT_READ: .*/weights-00000\.bin cannot be read"),
        ("weights-00000.bin", flipped, r"BAD_PACKAGE: weights-00000\.bin is damaged"),
        ("weights-00000.bin", lambda old: old[:-1], "BAD_PACKAGE: .*bytes, and should have"),
        ("model.bin", None, r"CANNOT_READ: .*/model\.bin cannot be read"),
        ("model.bin", flipped, r"BAD_PACKAGE: model\.bin .*damaged"),
        ("model.bin", lambda old: b"", r"BAD_PACKAGE: model\.bin .*truncated"),
        ("model.bin", lambda old: old[:8] + b"\2" + old[9:], "LATER_VERSION: .*program"),
        ("model.bin", raised(b"version"), "LATER_VERSION: .*format has version 2"),
        ("model.bin", raised(b"layout"), "LATER_VERSION: .*layout"),
    ],
)
def test_a_damaged_or_later_package(tiny, package_of, tmp_path, name, change, message):
    path = shutil.copytree(package_of(tiny), tmp_path / "pâquet") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(LibraryError, match=message):
        Model(path.parent)
