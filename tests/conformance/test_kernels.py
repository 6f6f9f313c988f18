"""What the conformance cases do not show of the Triton kernels: equal bits in any batch, and the
paths that only a card takes. They run in the interpreter, or on TOKENMILL_TEST_DEVICE."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.conformance.cases import attention, chunks, experts, mixture
from tests.support.devices import KERNEL_DEVICE, REAL, open_device
from tests.support.executors import ArrayModel, one_sequence, relative_error, roomy
from tests.support.formats import random_matrix
from tokenmill import ConfigError
from tokenmill.backends import select
from tokenmill.backends.reference import sampling as reference
from tokenmill.backends.torch import sampling
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.kernels import attention as attention_kernel
from tokenmill.backends.torch.kernels import products
from tokenmill.contracts.sampling import ADJUSTMENT, INVALID_LOGITS, ROW_PARAMS, SamplingMetadata
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.router import Router
from tokenmill.ir.tracer import Tracer

ROWS = 70


def target_with(**changes):
    return replace(open_device(KERNEL_DEVICE)._target, replays=False, **changes)


def results_of(model, result, batches, cache="f16", **changes):
    plan = model.plan(result, cache)
    executor = TorchBackend(target_with(**changes), "kernels").load(plan, model, roomy(plan))
    return np.vstack([executor.forward(batch).copy() for batch in batches])


def product(model, random, format="Q4_K"):
    x, bias = model.input(random.normal(size=(ROWS, 1024))), model.weight(random.normal(size=9))
    return model.tracer.linear(x, model.weight(random_matrix(random, format, 9, 1024)), bias)


def float_product(model, random):
    return product(model, random, "f32")


def norm(model, random):
    return model.tracer.norm(model.input(random.normal(size=(ROWS, 100))), 100, 1e-5, True)


def windowed_attention(model, random):
    parts = model.input(random.normal(size=(ROWS, 48))).split(16, 16, 16)
    return attention(model, parts, 16, window=50, sinks=3)


def routed_experts(model, random):
    x, logits = model.input(random.normal(size=(ROWS, 1027))).split(1024, 3)
    stacks = experts(model, random, 3, (16, 1024)), experts(model, random, 3, (5, 8))
    return mixture(model, x, model.tracer.record(Router(logits, 2)), *stacks)


def adapters(model, random):
    pair = model.weight(random.normal(size=(4, 1024))), model.weight(random.normal(size=(5, 4)))
    x, base = model.input(random.normal(size=(ROWS, 1029))).split(1024, 5)
    return model.tracer.emit(LoRA(x, base, (pair, None)))


def delta_rule(model, random):
    x, *gates = model.input(random.uniform(0, 0.5, (ROWS, 26))).split(24, 1, 1)
    parts = model.tracer.emit(Convolve(x, model.weight(random.normal(size=72)), 3)).split(8, 8, 8)
    return model.tracer.emit(Recurrence(*parts, gates[0], 8, 8, gates[1]))


@pytest.mark.parametrize(
    "layer",
    [
        *(product, float_product, windowed_attention, adapters),
        *(pytest.param(own, marks=pytest.mark.slow) for own in (norm, routed_experts, delta_rule)),
    ],
)
def test_an_invariant_target_gives_the_same_bits_in_any_batch(layer, monkeypatch):
    # So that these few rows count as a batch that fills the card, and need several rounds.
    monkeypatch.setattr(products, "_WANTED_PROGRAMS", 3)
    monkeypatch.setattr(attention_kernel, "_MOST_PART_FLOATS", 1)
    model, random = ArrayModel(Tracer()), np.random.default_rng(0)
    result, chosen = layer(model, random), random.integers(-1, 2, ROWS, np.int32)
    whole, cut = (
        results_of(model, result, chunks(ROWS, cuts, adapters=chosen), is_invariant=True)
        for cuts in ([], [5, 69])
    )
    np.testing.assert_array_equal(whole, cut)
    expected = model.load(result, "reference").forward(*chunks(ROWS, adapters=chosen))
    assert relative_error(whole, expected) < (0.05 if REAL else 1e-4)


def test_a_device_that_cannot_be_invariant_says_so():
    with pytest.raises(ConfigError, match=r"batch_invariant .* not on torch-cpu"):
        select.open_backend("torch-cpu", None, is_invariant=True)
    assert select.open_backend("vulkan", None, is_invariant=True).description.startswith("vulkan")


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K", "Q2_K", "zero points", "three bits", "IQ4_NL"])
def test_nibbles_are_decoded_by_ptx(format):
    """Each row picks one column, so every weight shows, with its three roundings to bf16."""
    model, random = ArrayModel(Tracer()), np.random.default_rng(0)
    weight = model.weight(random_matrix(random, format, 40, 256))
    result, batches = model.tracer.linear(model.input(np.eye(256)), weight), chunks(256, [3])
    on_nvidia = {} if REAL else {"half": torch.bfloat16, "vendor": "nvidia"}
    expected = model.load(result, "reference").forward(*chunks(256))
    errors = abs(results_of(model, result, batches, **on_nvidia) - expected)
    assert (errors <= 4 * 2.0**-8 * abs(expected).max(axis=0)).all()


@pytest.mark.parametrize("cache", ["f16", "q8"])
def test_attention_in_half_floats_keeps_small_values(cache):
    model, random = ArrayModel(Tracer()), np.random.default_rng(0)
    parts = model.input(random.normal(size=(9, 48)) * np.repeat([1, 1, 1e-3], 16)).split(16, 16, 16)
    result = attention(model, parts, 16)
    actual = results_of(model, result, chunks(9, [8]), cache, half=torch.bfloat16)
    assert relative_error(actual, model.load(result, "reference", cache).forward(*chunks(9))) < 2e-3


@pytest.mark.parametrize("fp8", [None] if REAL else ["e4m3", "e4m3fnuz"])
def test_large_batches_multiply_in_fp8(fp8):
    model, random = ArrayModel(Tracer()), np.random.default_rng(0)
    matrix = random_matrix(random, "e4m3", 40, 300)
    matrix.codes[:, 0] = -0.0
    x = model.input(random.normal(size=(ROWS, 300)) * np.geomspace(1e-3, 1e3, ROWS)[:, None])
    result = model.tracer.linear(x, model.weight(matrix))
    actual = results_of(model, result, chunks(ROWS), **({"fp8": fp8} if fp8 else {}))
    error = relative_error(
        actual, model.load(result, "reference").forward(one_sequence(range(ROWS)))
    )
    assert (0 if REAL else 2.0**-8) < error < 2.0**-4


def test_a_large_vocabulary_is_sampled_as_by_the_reference_in_any_batch():
    """Flat and peaked rows with many ties, which take several turns of each loop of the kernel."""
    random = np.random.default_rng(0)
    logits = (random.normal(size=(6, 9001)) * [[0.5], [4], [2], [2], [3], [1]]).round(1)
    rules = np.zeros(len(logits), ROW_PARAMS)
    rules["seed"], rules["given_token"], rules["temperature"] = range(6), -1, 0.9
    rules["top_p"], rules["top_k"] = [0.9, 0.9, 0.8, 1, 1, 1], [0, 0, 40, 700, 0, 0]
    rules["typical_p"][4], rules["top_logprobs"] = 0.5, 3
    target, logits = target_with(), logits.astype(np.float32)

    def sampled(rows):
        metadata = SamplingMetadata(rules[rows], np.zeros(0, ADJUSTMENT))
        return sampling.sample(target.upload(logits[rows]), metadata, target).records()

    together = sampled(slice(None))
    expected = reference.sample(logits, SamplingMetadata(rules, np.zeros(0, ADJUSTMENT)))
    np.testing.assert_array_equal(together["token"], expected["token"])
    np.testing.assert_allclose(together["logprob"], expected["logprob"], atol=1e-5)
    np.testing.assert_array_equal(sampled(slice(1, 2)), together[1:2])


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_kernel_alone_finds_invalid_logits(temperature):
    logits, target = np.zeros((4, 100), np.float32), target_with()
    logits[0, 70], logits[1, 3], logits[2], logits[3, 5] = np.nan, np.inf, -np.inf, 50
    rules = np.zeros(len(logits), ROW_PARAMS)
    rules["given_token"], rules["top_logprobs"] = -1, -1
    rules["temperature"], rules["top_p"] = temperature, 1
    metadata = SamplingMetadata(rules, np.zeros(0, ADJUSTMENT))
    records = sampling.sample(target.upload(logits), metadata, target).records()
    assert records["token"][:, 0].tolist() == [INVALID_LOGITS] * 3 + [5]
