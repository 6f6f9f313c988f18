"""Whole tiny models on the other back ends, against the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.checkpoints import quiet_engine
from tests.support.devices import (
    HALF_DEVICE,
    KERNEL_DEVICE,
    OTHER_DEVICES,
    REAL,
    is_webgpu,
    let_engines_open,
    open_device,
    rounding_of,
)
from tests.support.executors import load_executor, logits_in_chunks, relative_error, roomy
from tests.support.faults import core_of
from tests.support.images import about, noise
from tests.support.rounding import bound_of_rounding
from tokenmill import GenerationError
from tokenmill.backends.torch.executor import TorchExecutor
from tokenmill.loading.checkpoints import open_model

DENSE = ["llama", "gemma2", "gpt2", "bloom", "glm4", "olmo2"]
OTHERS = ["qwen2_moe", "qwen3_next", "rwkv6"]
MPS_IS_FULL = "MPS backend out of memory"
SCORED = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
TORCH_DEVICES = [device for device in OTHER_DEVICES if not is_webgpu(device)]


@pytest.fixture(autouse=True)
def engines_know_triton(monkeypatch):
    let_engines_open(monkeypatch)


def tolerance(device):
    """Keys and values that differ in the last bit may round to other half floats."""
    return max(2e-3, 8 * rounding_of(device))


@pytest.mark.parametrize("other", OTHER_DEVICES)
@pytest.mark.parametrize("name", DENSE + OTHERS)
def test_logits(family_folder, other, name):
    length = 6 if (name, other) == ("llama", "triton") else 30
    folder, tokens = family_folder(name), list(range(5, 5 + length))
    expected = logits_in_chunks(load_executor(folder), tokens)
    actual = logits_in_chunks(load_executor(folder, other), tokens, [length - 2, length - 1])
    assert relative_error(actual, expected) < tolerance(other)


@pytest.mark.parametrize(("name", "quantization"), [("llama", "q4"), ("gemma2", "bf16")])
@pytest.mark.parametrize("other", [REAL or HALF_DEVICE])
def test_logits_in_half_precision(family_folder, other, name, quantization):
    def logits(device):
        executor = load_executor(family_folder(name), device, quantization)
        return logits_in_chunks(executor, list(range(5, 35)), [28, 29])

    model, expected = open_model(str(family_folder(name)), quantization), logits("reference")
    reference = partial(logits, "reference")
    bound = bound_of_rounding(open_device(other), model.plan, model.weights, reference, expected)
    assert relative_error(logits(other), expected) < max(2e-3, bound) < 0.2


def embed(engine):
    return [row.embedding for row in engine.embeddings.create(input=["a b", "c"]).data]


def translate(engine):
    (choice,) = engine.completions.create(prompt="a b", max_tokens=4, **SCORED).choices
    return [choice.logprobs.token_logprobs]


def describe(engine):
    options = {"max_tokens": 3, "temperature": 0, "logprobs": True}
    (choice,) = engine.chat.completions.create(messages=about(noise(0), "a"), **options).choices
    return [[token.logprob for token in choice.logprobs.content]]


@pytest.mark.parametrize(("name", "ask"), [("bert", embed), ("t5", translate), ("llava", describe)])
@pytest.mark.parametrize("other", TORCH_DEVICES)
def test_encoders_on_torch(family_folder, other, name, ask):
    results = []
    for device in (other, "cpu"):
        with quiet_engine(family_folder(name), device=device) as engine:
            results.append(np.array(ask(engine)))
    assert relative_error(results[0], results[-1]) < tolerance(OTHER_DEVICES[0])


def traffic(engine):
    """The prompts share a start, and the replies open new pages at different steps."""

    def reply(length):
        prompt = list(range(5, 5 + length))
        (choice,) = engine.completions.create(
            prompt=prompt, max_tokens=length // 2, **SCORED
        ).choices
        return choice.logprobs.tokens, choice.logprobs.token_logprobs

    with ThreadPoolExecutor() as pool:
        return [reply(11), *pool.map(reply, (13, 27, 24))]


def assert_alike(actual, expected, device):
    """Rounding to a half type may flip a near tie, after which two replies part."""
    for (tokens, scores), (wanted, wanted_scores) in zip(actual, expected, strict=True):
        same = next(
            (n for n, pair in enumerate(zip(tokens, wanted, strict=True)) if len(set(pair)) > 1),
            len(tokens),
        )
        assert same == len(tokens) or rounding_of(device)
        np.testing.assert_allclose(scores[:same], wanted_scores[:same], atol=5 * tolerance(device))


@pytest.fixture(scope="module")
def expected(tiny):
    with quiet_engine(tiny, device="cpu") as engine:
        return traffic(engine)


@pytest.mark.parametrize("other", OTHER_DEVICES)
def test_mixed_batches_and_pages_from_a_tier(tiny, expected, other):
    options = {"prefill_chunk_size": 19, "kv_cache_host_size": "8MB", "speculative_mode": "disable"}
    with quiet_engine(tiny, device=other, **options) as engine:
        assert_alike(traffic(engine), expected, other)
        engine.reset()
        again = engine.completions.create(prompt=list(range(5, 32)), max_tokens=1, **SCORED)
        assert again.usage.prompt_tokens_details.cached_tokens >= 16
        assert again.choices[0].logprobs.token_logprobs[0] == pytest.approx(
            expected[2][1][0], abs=5 * tolerance(other)
        )


@pytest.mark.parametrize("other", OTHER_DEVICES)
def test_trees_of_drafts(tiny, expected, other):
    options = {"additional_models": [tiny], "spec_draft_length": 2, "spec_tree_width": 2}
    with quiet_engine(tiny, device=other, speculative_mode="small_draft", **options) as engine:
        # The model drafts for itself, so with the guesses reversed only later branches are right.
        (drafter,) = core_of(engine)._speculator.drafters
        real_guess = drafter.guess
        drafter.guess = lambda nodes, width: [
            [guess._replace(confidence=0) for guess in reversed(own)]
            for own in real_guess(nodes, width)
        ]
        assert_alike(traffic(engine), expected, other)
        assert engine.metrics()["accepted_draft_tokens_sum"] >= 15


@pytest.mark.parametrize("other", TORCH_DEVICES[:1])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, lambda: RuntimeError(MPS_IS_FULL)])
def test_want_of_memory_shrinks_a_step_or_fails_it_and_spares_the_engine(
    tiny, expected, other, error, monkeypatch
):
    def outputs_of(executor, batch, real=TorchExecutor._outputs_of):
        if len(batch.tokens) > most_rows:
            raise error()
        return real(executor, batch)

    with quiet_engine(tiny, device=other) as engine:
        monkeypatch.setattr(TorchExecutor, "_outputs_of", outputs_of)
        most_rows = 0
        with pytest.raises(GenerationError, match="ran out of memory"):
            engine.completions.create(prompt="a b c")
        most_rows = 2
        assert_alike(traffic(engine), expected, other)
        assert engine.metrics()["kv_cache_used_tokens"] == 0


# The last two look each token up in tables of different widths.
PROFILED = [(KERNEL_DEVICE, "qwen2_moe"), ("torch-cpu", "gemma4"), ("torch-cpu", "deepseek_v4")]


@pytest.mark.parametrize(("device", "name"), [own for own in PROFILED if own[0] in TORCH_DEVICES])
def test_the_profiling_run_needs_no_weights(family_folder, device, name):
    model = open_model(str(family_folder(name)))
    capacity = replace(roomy(model.plan), rows=3, out_rows=2)
    executor, batch = open_device(device).rehearsal(model.plan, model.weights, capacity)
    logits = executor.forward(batch)
    assert logits.shape == (2, model.plan.vocabulary_size)
    assert not logits.any()
