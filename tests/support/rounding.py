"""How far a back end that computes in narrow types may be from the reference.

A sum of products whose terms are each off by a share u is off by about u times the root of the
terms' squares. Where terms cancel, that is far more than u times the result, so no one bound fits
all cases. Each case's bound therefore comes from its own numbers: the reference runs once more
with noise of that size wherever a GPU rounds (Monte Carlo arithmetic; Parker, 1997).
"""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch

from tests.support.executors import relative_error
from tokenmill.backends.gpu_layout import Layout
from tokenmill.backends.reference.formulas import OPERATIONS
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.weights import unstacked

# The worst row of one random run is compared with the worst of another.
MARGIN = 2
_E4M3_UNIT = 2.0**-4
_MOST_ROWS_WITHOUT_FP8 = 64


def unit_of(kind):
    """The largest relative error of rounding to a type."""
    return torch.finfo(kind).eps / 2


def bound_of_rounding(backend, plan, weights, run_reference, expected):
    """For `relative_error`. It is 0 where the back end computes all in 32 bits."""
    target = getattr(backend, "_target", None)
    if target is None or target.half == torch.float32:
        return 0
    noise = _Noise(target, plan, weights, np.random.default_rng(0))
    with mock.patch.object(OPERATIONS, "handler", noise.handler(OPERATIONS.handler)):
        noisy = run_reference()
    return 0 if np.array_equal(noisy, expected) else MARGIN * relative_error(noisy, expected)


def bound_of_8_bit_activations(run_reference, expected, block=256):
    """For `relative_error` with K-quants, whose products round each block of inputs to int8."""
    usual = OPERATIONS.handler

    def compute(run, op):
        if isinstance(op, Linear):
            x = run.results[op.x.source]
            blocks = x.reshape(len(x), -1, np.gcd(block, x.shape[1]))
            scales = np.abs(blocks).max(axis=-1, keepdims=True) / 127
            rounded = (np.rint(blocks / scales) * scales).reshape(x.shape)
            run = replace(run, results=run.results | {op.x.source: rounded})
        return usual(op)(run, op)

    with mock.patch.object(OPERATIONS, "handler", return_value=compute):
        return MARGIN * relative_error(run_reference(), expected)


@dataclass
class _Noise:
    target: object
    plan: object
    weights: object
    random: np.random.Generator

    def handler(self, usual):
        def compute(run, op):
            codings = {name: self._codings(name) for name in op.weight_names() if name}
            rounded = [name for name, own in codings.items() if own - {"f32"}]
            if isinstance(op, Attention) and self.target.uses_triton:
                unit = input_unit = unit_of(torch.float16)
            elif rounded and not isinstance(op, Embed):
                unit = input_unit = unit_of(self.target.half)
                has_fp8 = getattr(self.target, "fp8", None) and {"e4m3"} in codings.values()
                if has_fp8 and len(run.batch.tokens) > _MOST_ROWS_WITHOUT_FP8:
                    input_unit = _E4M3_UNIT
            else:
                return usual(op)(run, op)
            floats = {value.source for value in op.inputs() if value.dtype == "f32"}
            inputs = {source: self._rounded(run.results[source], input_unit) for source in floats}
            matrices = {name: self._dequantized(run.weights[name], unit) for name in rounded}
            noisy = replace(run, results=run.results | inputs, weights=run.weights | matrices)
            return self._rounded(usual(op)(noisy, op), unit)

        return lambda op: compute

    def _codings(self, name):
        spec = self.plan.weights[name]
        names = () if spec.columns is None else unstacked({name: spec})
        parts = (part for own in names for part in self.weights.parts(own))
        return {Layout.of(part.format, spec.columns).coding for part in parts}

    def _rounded(self, values, unit):
        return (values * (1 + self._errors(values, unit))).astype(values.dtype)

    def _dequantized(self, values, unit):
        """A code is scaled and then offset, so even a small weight has a usual one's error."""
        usual = np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=-1, keepdims=True))
        return (self._rounded(values, unit) + usual * self._errors(values, unit)).astype(np.float32)

    def _errors(self, values, unit):
        return self.random.uniform(-unit, unit, values.shape)
