"""NaNs, extreme codes and rounding at its limits, on every instruction set and back end."""

from typing import get_args

import numpy as np
import pytest

from tests.conformance.cases import attention
from tests.support.devices import rounding_of
from tests.support.executors import CACHE_FORMATS, ArrayModel, logits_in_chunks, relative_error
from tests.support.formats import FORMATS, random_matrix
from tokenmill.ir.ops import Activation
from tokenmill.ir.tracer import Tracer


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def model(device):
    model = ArrayModel(Tracer())
    model.device = device
    return model


def run_both(model, result, rows, cuts=()):
    executors = (model.load(result, device) for device in (model.device, "reference"))
    return [logits_in_chunks(executor, list(range(rows)), cuts) for executor in executors]


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].is_integer])
@pytest.mark.cpu_only
def test_integer_sums_do_not_saturate(model, random, format):
    """Sums run over up to 256 inputs. Many tokens take other kernels than two."""
    weights = random_matrix(random, format, 32, 256)
    weights.codes[:16], weights.codes[16:] = 0, 2 ** FORMATS[format].bits - 1
    if "superscale" in weights.fields:
        subscales = weights.fields["scale"]
        subscales[::2], subscales[1::2] = subscales.min(), subscales.max()
    if "entry" in weights.fields:
        weights.fields["entry"][:] = FORMATS[format].codebook_rows().sum(axis=1).argmax()
    x = model.input(np.tile([[127.0], [-127.0]], (13, 256)))
    result = model.tracer.linear(x, model.weight(weights))
    assert relative_error(*run_both(model, result, 26, cuts=[2])) < 3e-6


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_finite_8_bit_float(model, random, format):
    matrix = random_matrix(random, format, 1, 256)
    matrix.codes.view(np.uint8)[:] = np.arange(256)
    matrix.codes[~np.isfinite(matrix.codes)] = 0
    np.testing.assert_array_equal(*run_both(model, model.tracer.embed(model.weight(matrix)), 1))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_row_only(model, random, format, bad):
    rows = random.normal(size=(5, 64))
    rows[2, 41] = bad
    result = model.tracer.linear(
        model.input(rows), model.weight(random_matrix(random, format, 32, 64))
    )
    native = logits_in_chunks(model.load(result, model.device), list(range(5)))
    assert np.isfinite(native).any(axis=1).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize("function", get_args(Activation))
def test_activations_keep_a_nan(model, function):
    result = model.tracer.activate(model.input(np.array([[1, np.nan]])), function)
    assert np.isnan(logits_in_chunks(model.load(result, model.device), [0])).tolist() == [
        [False, True]
    ]


@pytest.mark.cpu_only
def test_the_cache_rounds_to_half_floats_as_numpy_does(model, random):
    edges = [0, 2**-25, 2**-24, 3 * 2**-25, 2**-14, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 1e9]
    values = np.concatenate([edges, random.normal(size=246) * np.logspace(-9, 5, 246)])
    parts = model.input(np.concatenate([np.zeros(512), values])[None]).split(256, 256, 256)
    np.testing.assert_array_equal(*run_both(model, attention(model, parts, 256), 1))


@pytest.mark.parametrize("cache", CACHE_FORMATS)
@pytest.mark.cpu_only
def test_a_nan_does_not_reach_earlier_tokens(model, random, cache):
    rows = random.normal(size=(12, 48))
    rows[7, 16:] = np.nan
    result = attention(model, model.input(rows).split(16, 16, 16), 16)
    native = logits_in_chunks(model.load(result, model.device, cache), list(range(12)))
    assert np.isfinite(native[:7]).all()
    assert np.isnan(native[7:]).all()


@pytest.mark.parametrize("cache", CACHE_FORMATS[1:])
@pytest.mark.parametrize(("size", "latent"), [(16, None), (576, None), (576, 512)])
@pytest.mark.parametrize("kind", ["level", "spike"])
@pytest.mark.cpu_only
def test_integer_attention_does_not_overflow(model, cache, size, latent, kind):
    """Each query is parallel to its keys, and a whole segment has one value and equal weights.

    q4's rotation turns each kind of head into the other.
    """
    head = np.ones(size) if kind == "level" else np.resize(np.eye(64)[0], size)
    rows = np.tile(head, (257, 3))
    rows[256, size:] *= -0.1  # An overflowed score of the others would lose against this one.
    queries, keys, values = model.input(rows).split(size, size, size)
    parts = queries, keys, None if latent else values
    result = attention(model, parts, size, value_size=latent, values_in_keys=bool(latent))
    executors = (model.load(result, device, cache) for device in (model.device, "reference"))
    actual, expected = (logits_in_chunks(own, list(range(257))) for own in executors)
    assert relative_error(actual, expected) < rounding_of(model.device, cache)


@pytest.mark.parametrize(("cache", "most"), [("q16", 8e-4), ("q8", 0.025), ("q4", 0.1)])
@pytest.mark.cpu_only
def test_a_value_with_an_outlier_keeps_its_precision(model, random, cache, most):
    """With a window of one token, attention returns that token's value as it was cached."""
    values = random.normal(size=(50, 128))
    values[:, 5] = 12
    parts = model.input(np.tile(values, 3)).split(128, 128, 128)
    executor = model.load(attention(model, parts, 128, window=1), model.device, cache)
    assert most / 5 < relative_error(logits_in_chunks(executor, list(range(50))), values) < most
