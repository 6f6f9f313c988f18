"""Seeded weights for any hand-traced plan."""

import zlib

import numpy as np

from tokenmill.contracts.backend import WeightPart
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import unstacked
from tokenmill.quant.quantize import quantize
from tokenmill.quant.recipes import RECIPES


def plan_of(trace, result):
    program = trace.program(trace.output_rows(result))
    return ModelPlan({"main": program}, trace.weights, tuple(trace.state), 1024, result.width)


class RandomWeights:
    """`layout(name)` lists a matrix's equally high parts: a quantization, with "+order" or not."""

    description = "random weights"

    def __init__(self, plan, layout=lambda name: ["f32"], digest=None):
        self._specs = unstacked(plan.weights)
        self._layout = layout
        self.digest = lambda: digest

    def vector(self, name):
        return _generator(name).normal(size=self._specs[name].rows).astype(np.float32)

    def parts(self, name):
        spec, kinds = self._specs[name], self._layout(name)
        shape = spec.rows // len(kinds), spec.columns
        return [_part(f"{name} {index}", kind, shape) for index, kind in enumerate(kinds)]


def _part(seed, kind, shape):
    quantization, _, is_ordered = kind.partition("+")
    format = RECIPES[quantization].layers
    order = _generator(seed).permutation(shape[1]).astype(np.int32) if is_ordered else None

    def slabs():
        values = _generator(seed).normal(size=shape, scale=shape[1] ** -0.5)
        return [quantize(values.astype(np.float32), format)]

    return WeightPart(shape[0], format, slabs, order)


def _generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))
