"""What every stored format must satisfy."""

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.support.checkpoints import HELLO, quiet_engine
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tokenmill import ModelLoadError
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.ir.weights import unstacked
from tokenmill.loading.checkpoints import open_model
from tokenmill.quant.formats import in_input_order

MULTILINGUAL = (
    "Hello, World! It's 2024: I'LL pay $1,234.56  or\tnot.\r\n\n    def f(x): return x**2\n"
    "Ça va très bien, naïve Straße. Привет, мир! Γειά σου. مرحبا بالعالم नमस्ते दुनिया "
    "你好，世界。こんにちは 안녕하세요 🙂👩‍👩‍👧 𝄞   end "
)


def float_weights(folder):
    return {name: t.float().numpy() for name, t in load_file(folder / "model.safetensors").items()}


def loaded_weights(path, quantization=None):
    """By the names of transformers."""
    model = open_model(str(path), quantization)
    weights = {}
    for name, spec in unstacked(model.plan.weights).items():
        tensors = model.weights.segments(name, model.weights.target(name))
        for segment, tensor in zip(spec.segments, tensors, strict=True):
            # Two reads, cut where no block or word ends.
            halves = [tensor.read(*rows).dequantize() for rows in ((0, 3), (3, tensor.rows))]
            values = in_input_order(np.concatenate(halves), tensor.order)
            weights[segment] = values if spec.columns else values[:, 0]
    return weights


def assert_same_weights(actual, expected, tolerance=0):
    """`tolerance` is a share of each tensor's largest weight."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        limit = tolerance * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, 0, limit, err_msg=name)


def assert_runs_as_stored(path, expected, growth=1.04, tolerance=0):
    assert_same_weights(loaded_weights(path), expected, tolerance)
    model = open_model(str(path))
    stored = sum(array.size for array in model.checkpoint.tensors.arrays.all)
    assert WeightLayout(model.plan.weights, model.weights).size <= growth * stored
    native, reference = (
        logits_in_chunks(load_executor(path, device), list(range(40)), [30, 39])
        for device in ("cpu", "reference")
    )
    assert relative_error(native, reference) < 0.05  # Activations are rounded to 8 bits.


def answer(path, **options):
    with quiet_engine(path, **options) as engine:
        return engine.chat.completions.create(
            messages=HELLO, temperature=0, max_tokens=8, logprobs=True
        ).choices


def assert_refused(path, message, **options):
    with pytest.raises(ModelLoadError, match=message) as caught:
        answer(path, **options)
    assert "\n" not in str(caught.value)
