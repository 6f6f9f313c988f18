"""An encoder's long operations run in slices, which give the bits of the whole."""

import math

import numpy as np
import pytest

from tests.support.devices import open_device
from tests.support.executors import ArrayModel
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.engine.encoder import encoder_input_batch
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.tracer import Tracer


def run(model, result, lengths, features, seconds):
    """The result, and the number of pauses."""
    rows = sum(lengths)
    executor = open_device("cpu", 1).load(model.plan(result), model, Capacity(rows, rows, ()))
    parts = np.split(features, np.cumsum(lengths)[:-1])
    inputs = [EncoderInput("main", [-1] * len(p), range(len(p)), features=p.copy) for p in parts]
    slices, pauses = executor.encode("main", encoder_input_batch(inputs), seconds), 0
    while True:
        try:
            next(slices)
        except StopIteration as finished:
            return finished.value.copy(), pauses
        pauses += 1


def pauses_within_operations(model, result, lengths, features):
    whole, none = run(model, result, lengths, features, math.inf)
    sliced, pauses = run(model, result, lengths, features, 0)
    assert none == 0
    assert np.array_equal(sliced, whole)
    return pauses - run(model, result, [1], features[:1], 0)[1]


@pytest.mark.parametrize(("lengths", "slices"), [([3000], 4), ([70, 2900, 5], 4), ([2500], 2)])
def test_attention_is_sliced_by_heads_and_by_queries(lengths, slices):
    random, model = np.random.default_rng(0), ArrayModel(Tracer())
    features = random.standard_normal((sum(lengths), 8 * 32), np.float32)
    queries, keys, values = model.tracer.features(8 * 32).split(4 * 32, 2 * 32, 2 * 32)
    sinks = model.weight(random.standard_normal(4))
    style = AttentionStyle(32, 0.2, "bidirectional", slopes=(0, 1e-3, 2e-3, 0), sink_logits=sinks)
    result = model.tracer.attention(queries, (keys, values), style, None)
    assert pauses_within_operations(model, result, lengths, features) == slices - 1


def test_a_product_is_sliced_by_rows():
    random, model = np.random.default_rng(0), ArrayModel(Tracer())
    features = random.standard_normal((2500, 1024), np.float32)
    x = model.tracer.features(1024)
    weight = model.weight(random.standard_normal((1024, 1024)))
    result = model.tracer.add(x, model.tracer.linear(x, weight))
    assert pauses_within_operations(model, result, [2500], features) == 2
