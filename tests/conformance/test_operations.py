"""Every operation, on every instruction set and back end, against the reference back end."""

from functools import partial
from typing import get_args

import numpy as np
import pytest

from tests.support.devices import REAL, rounding_of
from tests.support.executors import ArrayModel, logits_in_chunks, relative_error
from tests.support.formats import FORMATS, random_matrix
from tokenmill.ir.ops import Activation, AttentionStyle, DistanceBias
from tokenmill.ir.tracer import Tracer

ROUNDING = 3e-6


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def model(device):
    model = ArrayModel(Tracer())
    model.device = device
    model.is_emulated = device in ("triton", "vulkan") and not REAL
    return model


def run_both(model, result, rows, cuts=(), cache="f16"):
    tokens = list(range(rows))
    native = logits_in_chunks(model.load(result, model.device, cache), tokens, cuts)
    return native, logits_in_chunks(model.load(result, "reference", cache), tokens)


def assert_agree(model, result, rows, cuts=(), cache="f16", tolerance=ROUNDING):
    error = relative_error(*run_both(model, result, rows, cuts, cache))
    assert error < max(tolerance, rounding_of(model.device))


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
    rows = 75 if model.is_emulated else 200
    x = model.input(exact_in_int8(random, rows, inputs))
    residual = model.input(random.normal(size=(rows, outputs)))
    weight = model.weight(random_matrix(random, format, outputs, inputs))
    product = model.tracer.linear(x, weight, model.weight(random.normal(size=outputs)))
    every_group_size = [1, 4] if model.is_emulated else np.cumsum(range(1, 14))
    result = model.tracer.add(residual, product)
    assert_agree(model, result, rows, every_group_size)


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].is_integer])
@pytest.mark.cpu_only
def test_integer_sums_do_not_saturate(model, random, format):
    weights = random_matrix(random, format, 32, 64)
    weights.codes[:16], weights.codes[16:] = 0, 2 ** FORMATS[format].bits - 1
    x = model.input(np.array([[127.0] * 64, [-127.0] * 64]))
    result = model.tracer.linear(x, model.weight(weights))
    assert_agree(model, result, 2)


@pytest.mark.parametrize("gated", [False, True])
def test_parts_with_their_own_formats_and_column_orders(model, random, gated):
    rows = random.integers(-127, 128, (30, 256)) // 127 * 127 / 4096  # Exact in any order.
    order = random.permutation(256).astype(np.int32)
    parts = [("zero points", 40, order), ("bf16", 9, None), ("Q4_0", 15, order[::-1].copy())]
    weight = model.stacked(*((random_matrix(random, f, n, 256), o) for f, n, o in parts))
    residual = model.input(random.normal(size=(30, 64)))
    bias = None if gated else model.weight(random.normal(size=64))
    product = model.tracer.linear(model.input(rows), weight, bias)
    result = model.tracer.gate(product) if gated else model.tracer.add(product, residual)
    assert_agree(model, result, 30, [1, 8])


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_finite_8_bit_float(model, random, format):
    matrix = random_matrix(random, format, 1, 256)
    matrix.codes.view(np.uint8)[:] = np.arange(256)
    matrix.codes[~np.isfinite(matrix.codes)] = 0
    np.testing.assert_array_equal(*run_both(model, model.tracer.embed(model.weight(matrix)), 1))


def test_activations_are_rounded_to_the_nearest_step(model, random):
    x = model.input(random.normal(size=(9, 256)))
    result = model.tracer.linear(x, model.weight(random.normal(size=(256, 256)), "q8"))
    assert_agree(model, result, 9, tolerance=0.007)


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


@pytest.mark.parametrize("format", ["f32", "q4"])
@pytest.mark.parametrize("width", [48, 21], ids=["fused", "separate"])
def test_swiglu(model, random, format, width):
    x = model.input(exact_in_int8(random, 15, 40))
    product = model.tracer.linear(x, model.weight(random.normal(size=(2 * width, 40)), format))
    assert_agree(model, model.tracer.gate(product), 15)


@pytest.mark.parametrize("function", get_args(Activation))
def test_activations_over_the_whole_range(model, function):
    values = np.concatenate([np.linspace(-80, 80, 999), np.geomspace(1e-6, 4, 50), [0]])
    result = model.tracer.activate(model.input(values[None]), function, 1, 0.3)
    rounding = 2e-6 if model.device == "cpu" else 2e-5  # GPUs' exponentials are coarser.
    np.testing.assert_allclose(*run_both(model, result, 1), rtol=rounding, atol=2e-7)


@pytest.mark.parametrize("function", get_args(Activation))
def test_activations_keep_a_nan(model, function):
    result = model.tracer.activate(model.input(np.array([[1, np.nan]])), function)
    assert np.isnan(logits_in_chunks(model.load(result, model.device), [0])).tolist() == [
        [False, True]
    ]


@pytest.mark.parametrize("format", ["f32", "q8"])
def test_an_activation_within_a_product(model, random, format):
    x, bias = model.input(exact_in_int8(random, 15, 40)), model.weight(random.normal(size=50))
    product = model.tracer.linear(x, model.weight(random.normal(size=(50, 40)), format), bias)
    result = model.tracer.add(model.tracer.activate(product, "gelu"), model.tracer.constant(bias))
    assert_agree(model, result, 15)


@pytest.mark.parametrize("how", ["add", "subtract", "multiply"])
@pytest.mark.parametrize("width", [37, 1])
def test_combine(model, random, how, width):
    a, b = (model.input(random.normal(size=(9, columns))) for columns in (37, width))
    np.testing.assert_array_equal(*run_both(model, getattr(model.tracer, how)(a, b), 9))


@pytest.mark.parametrize(("group", "weights"), [(70, 70), (14, 14), (14, 70)])
@pytest.mark.parametrize("centers", [False, True])
def test_norm(model, random, group, weights, centers):
    x = model.input(random.normal(1, size=(9, 70)) * np.logspace(-4, 4, 9)[:, None])
    weight, bias = (model.weight(random.normal(size=weights)) for _ in range(2))
    result = model.tracer.norm(x, group, 1e-5, centers, weight, bias if centers else None)
    assert_agree(model, result, 9)


@pytest.mark.parametrize(("head_size", "rotated"), [(6, 6), (64, 64), (80, 80), (80, 36)])
@pytest.mark.parametrize("neighbours", [False, True])
def test_rope(model, random, head_size, rotated, neighbours):
    rotation = model.tracer.rotation(np.geomspace(1, 1e-4, rotated // 2).tolist(), 1.2)
    _, x = model.input(random.normal(size=(600, 3 + 3 * head_size))).split(3, 3 * head_size)
    result = model.tracer.rope(x, rotation, head_size, neighbours)
    assert_agree(model, result, 600)


def long_run(model):
    """Its rows and cuts. The last steps of either are long enough to be split over the context."""
    if model.is_emulated:
        return 290, [1, 288, 289]
    return 560, [1, 2, 21, 255, 256, 257, 540, 541]


def attention(model, parts, head_size, is_cached=True, **options):
    queries, keys, values = parts
    style = AttentionStyle(head_size, head_size**-0.5, **options)
    slot = model.tracer.cache_slot(keys.width // head_size, style) if is_cached else None
    return model.tracer.attention(queries, (keys, values), style, slot)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(1, 1, 6), (6, 2, 64), (7, 1, 80), (2, 2, 128)]
)
@pytest.mark.parametrize("cache", ["f16", "q8"])
def test_attention(model, random, heads, kv_heads, head_size, cache):
    widths = (heads * head_size, kv_heads * head_size, kv_heads * head_size)
    parts = model.input(1.5 * random.normal(size=(560, sum(widths)))).split(*widths)
    result = attention(model, parts, head_size)
    assert_agree(model, result, *long_run(model), cache, tolerance=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 37},
        {"window": 270, "sinks": 5},
        {"window": 20, "sinks": 33},
        {"softcap": 2.0},
        {"slopes": (0.5, 0.1, 0.01, 0.0)},
    ],
    ids=str,
)
def test_styles_of_attention(model, random, options):
    parts = model.input(1.5 * random.normal(size=(560, 160))).split(80, 40, 40)
    result = attention(model, parts, 20, **options)
    assert_agree(model, result, *long_run(model), tolerance=1e-5)


@pytest.mark.parametrize("reach", ["causal", "whole"])
@pytest.mark.parametrize("rows", [1, 23, 300])
@pytest.mark.beyond_webgpu
def test_attention_without_a_cache_and_with_distance_biases(model, random, reach, rows):
    parts = model.input(random.normal(size=(rows, 120))).split(40, 40, 40)
    bias = DistanceBias(model.weight(random.normal(size=2 * 4)), (3, 2, 2, 1, 0, 1, 3, 3, 2))
    result = attention(model, parts, 20, is_cached=False, reach=reach, distance_bias=bias)
    assert_agree(model, result, rows, tolerance=1e-5)


@pytest.mark.parametrize("taps", [None, 4])
@pytest.mark.beyond_webgpu
def test_convolve(model, random, taps):
    x = model.input(random.normal(size=(30, 37)))
    result = model.tracer.convolve(x, taps and model.weight(random.normal(size=37 * taps)))
    np.testing.assert_allclose(*run_both(model, result, 30, [1, 3, 20, 21]), atol=2e-6)


@pytest.mark.parametrize("rule", ["rwkv", "delta"])
@pytest.mark.beyond_webgpu
def test_recurrence(model, random, rule):
    key_heads = 4 if rule == "rwkv" else 2
    inputs = [
        model.input(0.3 * random.normal(size=(30, n)))
        for n in (key_heads * 12, key_heads * 12, 4 * 20)
    ]
    decay = model.input(random.uniform(size=(30, 48 if rule == "rwkv" else 4)))
    if rule == "rwkv":
        gate = {"bonus": model.weight(random.normal(size=48))}
    else:
        gate = {"strength": model.input(random.uniform(size=(30, 4)))}
    result = model.tracer.recurrence(inputs, (12, 20), decay, **gate)
    assert_agree(model, result, 30, [1, 3, 20, 21])


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.beyond_webgpu
def test_a_mixture_reads_only_the_chosen_experts(model, random, normalizes):
    weights = [random.normal(size=(24, 40)) for _ in range(5)]
    weights[3][:] = np.nan
    scores = random.normal(size=(30, 5)) - 50 * (np.arange(5) == 3)
    experts = [
        model.tracer.branch(40, partial(model.tracer.linear, weight=model.weight(w)))
        for w in weights
    ]
    x = model.input(random.normal(size=(30, 40)))
    result = model.tracer.mixture(x, experts, model.input(scores), 2, normalizes)
    assert_agree(model, result, 30, [1, 8])


@pytest.mark.cpu_only
def test_the_cache_rounds_to_half_floats_as_numpy_does(model, random):
    edges = [0, 2**-25, 2**-24, 3 * 2**-25, 2**-14, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 1e9]
    values = np.concatenate([edges, random.normal(size=246) * np.logspace(-9, 5, 246)])
    parts = model.input(np.concatenate([np.zeros(512), values])[None]).split(256, 256, 256)
    np.testing.assert_array_equal(*run_both(model, attention(model, parts, 256), 1))


@pytest.mark.parametrize("cache", ["f16", "q8"])
@pytest.mark.cpu_only
def test_a_nan_does_not_reach_earlier_tokens(model, random, cache):
    rows = random.normal(size=(12, 48))
    rows[7, 16:] = np.nan
    result = attention(model, model.input(rows).split(16, 16, 16), 16)
    native = logits_in_chunks(model.load(result, model.device, cache), list(range(12)))
    assert np.isfinite(native[:7]).all()
    assert np.isnan(native[7:]).all()


@pytest.mark.parametrize("format", ["f32", "q4"])
@pytest.mark.beyond_webgpu
def test_a_mixture_of_gated_experts(model, random, format):
    def expert(x):
        up = model.tracer.linear(x, model.weight(random.normal(size=(64, 40)), format))
        return model.tracer.linear(
            model.tracer.gate(up), model.weight(random.normal(size=(24, 32)))
        )

    experts = [model.tracer.branch(40, expert) for _ in range(3)]
    x, scores = model.input(exact_in_int8(random, 30, 40)), model.input(random.normal(size=(30, 3)))
    assert_agree(model, model.tracer.mixture(x, experts, scores, 2, True), 30, [1], tolerance=1e-5)
