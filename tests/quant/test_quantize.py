import gguf
import numpy as np
import pytest

from tokenmill.native import _native
from tokenmill.quant import quantize as quantizer
from tokenmill.quant.quantize import quantize
from tokenmill.quant.recipes import Q4, RECIPES

VALUES = np.random.default_rng(0).standard_t(8, size=(64, 800)).astype(np.float32)


def error(restored):
    return np.linalg.norm(restored - VALUES) / np.linalg.norm(VALUES)


@pytest.mark.parametrize(("name", "kind"), [("q4", "Q4_0"), ("q5", "Q5_0"), ("q8", "Q8_0")])
def test_the_search_beats_rounding_to_nearest(name, kind):
    kind = gguf.GGMLQuantizationType[kind]
    nearest = gguf.dequantize(gguf.quantize(VALUES, kind), kind)
    assert error(quantize(VALUES, RECIPES[name].layers).dequantize()) < 0.97 * error(nearest)


def test_six_bits_halve_the_error_of_five():
    five, six = (quantize(VALUES, RECIPES[name].layers).dequantize() for name in ("q5", "q6"))
    assert error(six) < 0.5 * error(five)


def test_llama_cpp_is_never_given_minus_128():
    assert quantize(VALUES, RECIPES["q8"].layers).codes.min() == 1


def test_every_instruction_set_finds_the_same_scales(isa, monkeypatch):
    expected = quantize(VALUES[:3], Q4).dequantize()
    monkeypatch.setattr(quantizer, "_device", lambda: _native.Device(isa, 1))
    np.testing.assert_array_equal(quantize(VALUES[:3], Q4).dequantize(), expected)


def test_values_on_the_grid_survive():
    values = np.float32([np.arange(32) % 16 - 8, np.zeros(32), 8 - np.arange(32) % 16]) * 0.25
    np.testing.assert_array_equal(quantize(values, Q4).dequantize(), values)


@pytest.mark.parametrize("name", ["q4", "q6", "f16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e12, 1e30])
def test_what_cannot_be_stored_is_refused(name, bad):
    with pytest.raises(ValueError, match="not finite, or too large"):
        quantize(np.float32([[1.0, bad]]), RECIPES[name].layers)
