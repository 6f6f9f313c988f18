"""Every operation, on every instruction set, against the reference back end."""

import numpy as np
import pytest

from tests.support.executors import ArrayModel, logits_in_chunks, relative_error
from tests.support.formats import FORMATS, random_matrix
from tokenmill.ir.tracer import Tracer

ROUNDING = 3e-6


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def model(isa):
    return ArrayModel(Tracer())


def run_both(model, result, rows, cuts=(), cache="f16"):
    tokens = list(range(rows))
    native = logits_in_chunks(model.load(result, "cpu", cache), tokens, cuts)
    return native, logits_in_chunks(model.load(result, "reference", cache), tokens)


def exact_in_int8(random, rows, columns):
    """Activations that quantizing leaves unchanged, so that integer kernels get no slack."""
    blocks = random.integers(-127, 128, (rows, -(-columns // 32), 32))
    blocks[:, :, 0] = 127
    scales = 2.0 ** random.integers(-9, -5, (*blocks.shape[:2], 1))
    return (blocks * scales).reshape(rows, -1)[:, :columns]


@pytest.mark.parametrize("format", FORMATS)
def test_embed(model, random, format):
    table = model.weight(random_matrix(random, format, 45, 600))
    native, reference = run_both(model, model.tracer.embed(table), 45)
    if FORMATS[format].offset or FORMATS[format].zero:  # Rounded in another order.
        assert relative_error(native, reference) < 2e-7
    else:
        np.testing.assert_array_equal(native, reference)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(7, 5), (96, 256), (40, 1100)])
def test_linear_with_bias_and_residual(model, random, format, outputs, inputs):
    rows = 200
    x = model.input(exact_in_int8(random, rows, inputs))
    residual = model.input(random.normal(size=(rows, outputs)))
    weight = model.weight(random_matrix(random, format, outputs, inputs))
    product = model.tracer.linear(x, weight, model.weight(random.normal(size=outputs)))
    every_group_size = np.cumsum(range(1, 14))
    result = model.tracer.add(residual, product)
    assert relative_error(*run_both(model, result, rows, every_group_size)) < ROUNDING


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].is_integer])
def test_integer_sums_do_not_saturate(model, random, format):
    weights = random_matrix(random, format, 32, 64)
    weights.codes[:16], weights.codes[16:] = 0, 2 ** FORMATS[format].bits - 1
    x = model.input(np.array([[127.0] * 64, [-127.0] * 64]))
    result = model.tracer.linear(x, model.weight(weights))
    assert relative_error(*run_both(model, result, 2)) < ROUNDING


@pytest.mark.parametrize("gated", [False, True])
def test_parts_with_their_own_formats_and_column_orders(model, random, gated):
    rows = random.integers(-127, 128, (30, 256)) // 127 * 127 / 4096  # Exact in any order.
    order = random.permutation(256).astype(np.int32)
    parts = [("zero points", 40, order), ("bf16", 9, None), ("Q4_0", 15, order[::-1].copy())]
    weight = model.stacked(*((random_matrix(random, f, n, 256), o) for f, n, o in parts))
    residual = model.input(random.normal(size=(30, 64)))
    bias = None if gated else model.weight(random.normal(size=64))
    product = model.tracer.linear(model.input(rows), weight, bias)
    result = model.tracer.swiglu(product) if gated else model.tracer.add(product, residual)
    assert relative_error(*run_both(model, result, 30, [1, 8])) < ROUNDING


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_finite_8_bit_float(model, random, format):
    matrix = random_matrix(random, format, 1, 256)
    matrix.codes.view(np.uint8)[:] = np.arange(256)
    matrix.codes[~np.isfinite(matrix.codes)] = 0
    np.testing.assert_array_equal(*run_both(model, model.tracer.embed(model.weight(matrix)), 1))


def test_activations_are_rounded_to_the_nearest_step(model, random):
    x = model.input(random.normal(size=(9, 256)))
    result = model.tracer.linear(x, model.weight(random.normal(size=(256, 256)), "q8"))
    assert relative_error(*run_both(model, result, 9)) < 0.007


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_row_only(model, random, format, bad):
    rows = random.normal(size=(5, 64))
    rows[2, 41] = bad
    result = model.tracer.linear(
        model.input(rows), model.weight(random_matrix(random, format, 32, 64))
    )
    native = logits_in_chunks(model.load(result, "cpu"), list(range(5)))
    assert np.isfinite(native).any(axis=1).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize("format", ["f32", "q4"])
@pytest.mark.parametrize("width", [48, 21], ids=["fused", "separate"])
def test_swiglu(model, random, format, width):
    x = model.input(exact_in_int8(random, 15, 40))
    product = model.tracer.linear(x, model.weight(random.normal(size=(2 * width, 40)), format))
    assert relative_error(*run_both(model, model.tracer.swiglu(product), 15)) < ROUNDING


def test_silu_over_the_whole_range(model):
    gates = np.linspace(-120, 120, 999)
    x = model.input(np.concatenate([gates, np.ones(999)])[None])
    native, reference = run_both(model, model.tracer.swiglu(x), 1)
    np.testing.assert_allclose(native, reference, rtol=1e-6, atol=1e-30)


def test_add(model, random):
    a, b = (model.input(random.normal(size=(9, 37))) for _ in range(2))
    np.testing.assert_array_equal(*run_both(model, model.tracer.add(a, b), 9))


@pytest.mark.parametrize("group", [70, 14])
def test_rms_norm(model, random, group):
    x = model.input(random.normal(size=(9, 70)) * np.logspace(-4, 4, 9)[:, None])
    result = model.tracer.rms_norm(x, model.weight(random.normal(size=group)), 1e-5)
    assert relative_error(*run_both(model, result, 9)) < ROUNDING


@pytest.mark.parametrize("head_size", [6, 64, 80])
def test_rope(model, random, head_size):
    rotation = model.tracer.rotation(np.geomspace(1, 1e-4, head_size // 2).tolist(), 1.2)
    _, x = model.input(random.normal(size=(600, 3 + 3 * head_size))).split(3, 3 * head_size)
    assert relative_error(*run_both(model, model.tracer.rope(x, rotation), 600)) < ROUNDING


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(1, 1, 6), (6, 2, 64), (7, 1, 80), (2, 2, 128)]
)
@pytest.mark.parametrize("cache", ["f16", "q8"])
def test_attention(model, random, heads, kv_heads, head_size, cache):
    widths = (heads * head_size, kv_heads * head_size, kv_heads * head_size)
    parts = model.input(1.5 * random.normal(size=(560, sum(widths)))).split(*widths)
    result = model.tracer.attention(*parts, head_size)
    cuts = [1, 2, 21, 255, 256, 257, 540, 541]
    assert relative_error(*run_both(model, result, 560, cuts, cache)) < 1e-5


def test_the_cache_rounds_to_half_floats_as_numpy_does(model, random):
    edges = [0, 2**-25, 2**-24, 3 * 2**-25, 2**-14, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 1e9]
    values = np.concatenate([edges, random.normal(size=246) * np.logspace(-9, 5, 246)])
    parts = model.input(np.concatenate([np.zeros(512), values])[None]).split(256, 256, 256)
    np.testing.assert_array_equal(*run_both(model, model.tracer.attention(*parts, 256), 1))


@pytest.mark.parametrize("cache", ["f16", "q8"])
def test_a_nan_does_not_reach_earlier_tokens(model, random, cache):
    rows = random.normal(size=(12, 48))
    rows[7, 16:] = np.nan
    result = model.tracer.attention(*model.input(rows).split(16, 16, 16), 16)
    native = logits_in_chunks(model.load(result, "cpu", cache), list(range(12)))
    assert np.isfinite(native[:7]).all()
    assert np.isnan(native[7:]).all()
