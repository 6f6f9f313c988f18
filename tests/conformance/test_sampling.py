"""The native sampler against the reference, and the reference against transformers."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.executors import ArrayModel, one_sequence
from tokenmill.contracts.sampling import (
    ADJUSTMENT,
    INVALID_LOGITS,
    NO_MASKS,
    NOTHING_ALLOWED,
    ROW_PARAMS,
    SamplingMetadata,
)
from tokenmill.ir.tracer import Tracer


def sample(device, logits, rows, records=(), masks=NO_MASKS, **fields):
    model = ArrayModel(Tracer())
    executor = model.load(model.input(np.asarray(logits)), device)
    rules = np.zeros(len(rows), ROW_PARAMS)
    defaults = {"given_token": -1, "temperature": 1, "top_p": 1, "top_logprobs": -1}
    for name, value in (defaults | {"position": np.arange(len(rows))} | fields).items():
        rules[name] = value
    sampling = SamplingMetadata(rules, np.array(list(records), ADJUSTMENT), masks)
    return executor.step(one_sequence(rows), sampling)


def test_native_and_reference_choose_alike(device):
    random = np.random.default_rng(0)
    rows = 60 if device == "triton" else 400
    logits = (random.normal(size=(rows, 1003)) * random.uniform(0.1, 8, (rows, 1))).round(1)
    tokens = random.integers(0, 1003, 30 * rows)
    adjustments = [(t, random.uniform(0.5, 2), random.normal() * 4) for t in tokens]
    fields = {
        "seed": random.integers(0, 2**64, rows, np.uint64),
        "temperature": random.choice([0, 1e-3, 0.6, 1, 50], rows),
        "top_p": random.choice([1, 1, 0.95, 0.31, 0], rows),
        "top_k": random.choice([0, 0, 1, 7, 1003], rows),
        "min_p": random.choice([0, 0, 0.05, 1], rows),
        "top_logprobs": random.choice([-1, 0, 20], rows),
        "given_token": random.choice([-1, -1, -1, 1002], rows),
        "adjustments": 30,
        "masked": np.arange(rows) % 2,
        "typical_p": random.choice([0, 0, 0.23, 0.87], rows),
        "first_timestamp": random.choice([0, 0, 700, 990], rows),
    }
    masks = random.integers(0, 2**32, (rows // 2, 32), np.uint32)
    masks[random.random(masks.shape) < 0.5] = 0
    native, reference = (
        sample(name, logits, range(rows), adjustments, masks, **fields)
        for name in (device, "reference")
    )
    np.testing.assert_array_equal(native["token"], reference["token"])
    np.testing.assert_allclose(native["logprob"], reference["logprob"], atol=1e-5)
    for mask, (token, *_), given in zip(
        masks, native["token"][1::2], fields["given_token"][1::2], strict=True
    ):
        assert given >= 0 or mask[token // 32] >> token % 32 & 1


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [transformers.TemperatureLogitsWarper(0.5)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"typical_p": 0.3}, [transformers.TypicalLogitsWarper(0.3)]),
        (
            {"top_k": 6, "typical_p": 0.6},
            [transformers.TopKLogitsWarper(6), transformers.TypicalLogitsWarper(0.6)],
        ),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2, "top_k": 5, "top_p": 0.8},
            [
                transformers.TemperatureLogitsWarper(2.0),
                transformers.TopKLogitsWarper(5),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(fields, warpers):
    logits = np.random.default_rng(1).normal(size=(1, 12))
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits))
    expected = scores.softmax(-1)[0].numpy()
    draws = [sample("cpu", logits, [0] * 1000, seed=seed, **fields)["token"] for seed in range(10)]
    shares = np.bincount(np.ravel(draws), minlength=12) / 10_000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.015)


@pytest.mark.parametrize("is_reference", [False, True])
def test_rows_without_a_token_say_why(device, is_reference):
    device = "reference" if is_reference else device
    logits = [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [0, 2, 1], [0, 2, 1]]
    bans = [(token, 1, -np.inf) for token in range(3)]
    result = sample(device, logits, range(5), bans, temperature=0, adjustments=[0, 0, 0, 3, 0])
    assert result["token"][:, 0].tolist() == [INVALID_LOGITS] * 3 + [NOTHING_ALLOWED, 1]
