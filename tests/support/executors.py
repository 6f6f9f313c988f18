"""Running a back end without the engine."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from tests.support.devices import open_device
from tokenmill.api.opening import open_model
from tokenmill.contracts.backend import Capacity, WeightPart
from tokenmill.contracts.batch import Batch, pages_for
from tokenmill.ir.plan import ModelPlan
from tokenmill.quant.formats import Matrix
from tokenmill.quant.quantize import quantize
from tokenmill.quant.recipes import RECIPES

MOST_GROUPS = 2
ROOMY = Capacity(rows=1024, out_rows=1024, pages=(64,))


def roomy(plan):
    return replace(ROOMY, pages=ROOMY.pages * len(plan.state))


def load_executor(path, device="cpu", quantization=None, threads=None, capacity=None, cache="f16"):
    model = open_model(str(path), quantization)
    plan = model.plan.with_cache_format(cache)
    return open_device(device, threads).load(plan, model.weights, capacity or roomy(plan))


def one_sequence(tokens, start=0):
    """A batch that gives logits for every token. Its pages run backwards, to be out of order."""
    rows = len(tokens)
    pages = ROOMY.pages[0] - 1 - np.arange(pages_for(start + rows), dtype=np.int32)
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.arange(start, start + rows, dtype=np.int32),
        row_starts=np.array([0, rows], np.int32),
        past_lens=np.array([start], np.int32),
        page_tables=(pages[None],) * MOST_GROUPS,
        out_rows=np.arange(rows, dtype=np.int32),
        copies=np.zeros((0, 3), np.int32),
    )


def logits_in_chunks(executor, tokens, cuts=()):
    edges = [0, *cuts, len(tokens)]
    spans = pairwise(edges)
    return np.vstack([executor.forward(one_sequence(tokens[a:b], a)).copy() for a, b in spans])


def relative_error(actual, expected):
    """Of the worst row."""
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


class ArrayModel:
    """A hand-traced program with its weights in memory."""

    description = "arrays"

    def __init__(self, tracer):
        self.tracer = tracer
        self._weights = {}
        self._programs = {}

    def weight(self, values, format="f32"):
        if isinstance(values, Matrix):
            return self.stacked((values, None))
        values = values.astype(np.float32)
        if values.ndim == 2 and format == "f32":  # The quantizer would refuse a NaN.
            return self.weight(Matrix(RECIPES[format].layers, values))
        if values.ndim == 2:
            return self.weight(quantize(values, RECIPES[format].layers))
        return self._declare(values, len(values), None)

    def stacked(self, *matrices_and_orders):
        parts = [
            WeightPart(len(matrix), matrix.format, lambda matrix=matrix: [matrix], order)
            for matrix, order in matrices_and_orders
        ]
        columns = matrices_and_orders[0][0].codes.shape[1]
        return self._declare(parts, sum(part.rows for part in parts), columns)

    def _declare(self, weight, rows, columns):
        name = self.tracer.weight({f"w{len(self._weights)}": rows}, columns)
        self._weights[name] = weight
        return name

    def input(self, rows):
        """Token i then stands for row i."""
        return self.tracer.embed(self.weight(rows))

    def load(self, result, device, cache="f16"):
        if not self._programs:
            self._programs["main"] = self.tracer.program(self.tracer.output_rows(result))
        plan = ModelPlan(
            self._programs, self.tracer.weights, tuple(self.tracer.state), 1024, result.width
        )
        return open_device(device, None).load(plan.with_cache_format(cache), self, roomy(plan))

    def digest(self):
        return None

    def vector(self, name):
        return self._weights[name]

    parts = vector
