import numpy as np
import pytest

from tokenmill.quant.quantize import quantize


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.09)])
def test_error_on_normal_weights(bits, error):
    values = np.random.default_rng(0).normal(size=(64, 200))
    restored = quantize(values, bits).dequantize()
    assert np.linalg.norm(restored - values) / np.linalg.norm(values) < error


def test_values_on_the_grid_survive():
    values = np.array([np.arange(32) % 16 - 8, np.zeros(32), 8 - np.arange(32) % 16]) * 0.25
    np.testing.assert_array_equal(quantize(values, 4).dequantize(), values)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e9])
def test_what_cannot_be_stored_is_refused(bad):
    with pytest.raises(ValueError, match="not finite, or too large"):
        quantize(np.array([[1.0, bad]]), 4)
