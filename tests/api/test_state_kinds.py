"""Sliding windows, recurrent state and sources, through the engine."""

import platform
import shutil
from random import Random

import numpy as np
import pytest
import torch

from tests.support.checkpoints import HELLO, edit_json, quiet_engine
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.families import FAMILIES
from tests.support.faults import core_of
from tests.support.recorder import Recorder
from tokenmill import BadRequestError, ConfigError, ContextLengthError, ModelLoadError
from tokenmill.loading.checkpoints import open_model

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def test_a_window_holds_few_pages_however_long_the_text(family_folder):
    options = {"mode": "interactive", "prefill_chunk_size": 8, "prefix_cache_mode": "disable"}
    with quiet_engine(family_folder("mistral"), **options) as engine:
        assert core_of(engine).scheduler.groups[0].pool.capacity == 6
        reply = engine.completions.create(prompt=list(range(200)), max_tokens=50, ignore_eos=True)
    assert reply.usage.total_tokens == 250


def test_a_window_with_sinks_on_any_decoder(family_folder):
    folder, tokens = family_folder("llama"), list(range(5, 95))
    with quiet_engine(
        folder, sliding_window_size=20, attention_sink_size=3, prefill_chunk_size=16
    ) as engine:
        recorder = Recorder(engine)
        engine.completions.create(prompt=tokens, seed=0, max_tokens=1)
    keys = torch.arange(len(tokens))
    is_seen = (keys <= keys[:, None]) & ((keys > keys[:, None] - 20) | (keys < 3))
    with torch.no_grad():
        expected = FAMILIES["llama"].oracle(folder)(
            tokens, attention_mask=is_seen.float().log()[None, None]
        )
    assert relative_error(recorder.logits(0), expected[-1:].numpy()) < 5e-3


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_sink_size": 4}),
        ("rwkv6", {"sliding_window_size": 64}),
        ("rwkv6", {"kv_cache_dtype": "q8"}),
        ("llama", {"kv_state_kind": "rnn_state"}),
        ("t5", {"sliding_window_size": 64}),
    ],
)
def test_an_option_without_effect_is_refused(family_folder, family, config):
    with pytest.raises(ConfigError, match=next(iter(config))):
        quiet_engine(family_folder(family), **config)


@pytest.mark.parametrize(
    ("quantization", "asked", "chosen"),
    [
        (None, "auto", "f16"),
        ("q8", "auto", "q16" if platform.machine() == "x86_64" else "f16"),
        ("q8", "f16", "f16"),
        (None, "q4", "q4"),
    ],
)
def test_the_format_of_the_cache(tiny, quantization, asked, chosen):
    tokens = list(range(5, 45))
    with quiet_engine(
        tiny, device="cpu", quantization=quantization, kv_cache_dtype=asked
    ) as engine:
        recorder = Recorder(engine)
        engine.completions.create(prompt=tokens, seed=0, max_tokens=1)
    executor = load_executor(tiny, quantization=quantization, cache=chosen)
    np.testing.assert_array_equal(recorder.logits(0), logits_in_chunks(executor, tokens)[-1:])


def test_a_device_refuses_a_format_that_it_lacks(tiny):
    with pytest.raises(ModelLoadError, match="torch-cpu cannot run a q4 KV cache"):
        quiet_engine(tiny, device="torch-cpu", kv_cache_dtype="q4")


@pytest.mark.parametrize("family", ["rwkv5", "rwkv6", "qwen3_next"])
def test_a_continued_chat_resumes_from_saved_state(family_folder, family):
    with quiet_engine(family_folder(family)) as engine:
        first = engine.chat.completions.create(messages=HELLO, **GREEDY)
        # The reply comes back in other words, as when a template drops the reasoning.
        turns = [*HELLO, {"role": "assistant", "content": "Yes"}, *HELLO]
        resumed = engine.chat.completions.create(messages=turns, logprobs=True, n=2, **GREEDY)
        engine.reset()
        cold = engine.chat.completions.create(messages=turns, logprobs=True, n=2, **GREEDY)
    assert resumed.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 3
    assert resumed.choices == cold.choices


def test_a_continued_text_resumes_after_the_reply(family_folder):
    with quiet_engine(family_folder("rwkv6")) as engine:
        recorder = Recorder(engine)
        engine.completions.create(prompt=[5] * 30, seed=0, **GREEDY)
        reply = engine.completions.create(prompt=[5] * 30 + recorder.tokens(0), **GREEDY)
    assert reply.usage.prompt_tokens_details.cached_tokens == 41


def test_a_source_and_its_reply_each_have_the_window(family_folder):
    with quiet_engine(family_folder("bart")) as engine:
        reply = engine.completions.create(prompt=[7] * 256, ignore_eos=True, n=2)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (256, 2 * 255)
        with pytest.raises(ContextLengthError, match="prompt has 257 tokens"):
            engine.completions.create(prompt=[7] * 257)
        with pytest.raises(BadRequestError, match="no log probabilities"):
            engine.completions.create(prompt="a", echo=True, logprobs=1)


def test_a_source_is_cached_only_whole(family_folder):
    with quiet_engine(family_folder("t5")) as engine:
        replies = [
            engine.completions.create(prompt=[7] * 40 + [last], logprobs=1, **GREEDY)
            for last in (8, 9, 8)
        ]
        chosen = engine.completions.create(
            prompt="a", response_format={"type": "choice", "choice": ["yes", "no"]}
        )
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 41]
    assert replies[0].choices == replies[2].choices != replies[1].choices
    assert chosen.choices[0].text in ("yes", "no")


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_5_moe"])
def test_routers_stay_unquantized_and_experts_may_be_stacked(family_folder, tmp_path, family):
    stacked = FAMILIES[family].make(tmp_path, save_original_format=False)
    logits = []
    for folder in (family_folder(family), stacked):
        model = open_model(str(folder), "q4")
        formats = {
            name: model.weights.parts(f"model.layers.0.mlp.{name}.weight")[0].format.name
            for name in ("gate", "experts.4.down_proj")
        }
        assert formats == {"gate": "f32", "experts.4.down_proj": "q4"}
        logits.append(logits_in_chunks(load_executor(folder), list(range(20))))
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.checkpoint.tensors.arrays
    np.testing.assert_array_equal(*logits)


def cached_tokens(engine, prompt):
    reply = engine.completions.create(prompt=prompt, temperature=0, max_tokens=40, ignore_eos=True)
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def windowed(family_folder, tmp_path):
    """Full and sliding layers, with a context of many windows."""
    folder = shutil.copytree(family_folder("gemma2"), tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=8192)
    with quiet_engine(folder, mode="interactive", prefill_chunk_size=32) as engine:
        yield engine


def test_interleaved_conversations_hit_the_cache_of_a_sliding_window(windowed):
    random = Random(0)
    histories = [[first] for first in range(20, 26)]
    for turn in range(3):
        for history in histories:
            earlier = len(history)
            # The reply comes back in other words, as when a template drops the reasoning.
            history += random.choices(range(30, 300), k=300)
            assert cached_tokens(windowed, history) >= (earlier if turn else 0)


def test_a_sliding_window_is_kept_where_prompts_have_parted(windowed):
    random = Random(0)
    system, *tasks = (random.choices(range(30, 300), k=1500) for _ in range(5))
    hits = [cached_tokens(windowed, system + task) for task in tasks]
    assert min(hits[2:]) >= len(system)
