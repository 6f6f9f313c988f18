"""Running a back end without the engine."""

from dataclasses import replace
from itertools import pairwise
from typing import get_args

import numpy as np

from tests.support.devices import open_device
from tokenmill.contracts.backend import Capacity, WeightPart
from tokenmill.contracts.batch import Batch
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import CacheFormat, pages_for
from tokenmill.loading.checkpoints import open_model
from tokenmill.quant.formats import Matrix
from tokenmill.quant.quantize import quantize
from tokenmill.quant.recipes import RECIPES

MOST_GROUPS = 4
ROOMY = Capacity(rows=1024, out_rows=1024, pages=(64,))

CACHE_FORMATS = get_args(CacheFormat)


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
        block_tables=(pages[None],) * MOST_GROUPS,
        out_rows=np.arange(rows, dtype=np.int32),
        copies=np.zeros((0, 3), np.int32),
    )


def logits_in_chunks(executor, tokens, cuts=()):
    edges = [0, *cuts, len(tokens)]
    spans = pairwise(edges)
    return np.vstack([executor.forward(one_sequence(tokens[a:b], a)).copy() for a, b in spans])


def pooled_outputs(engine, texts):
    """Each text's embedding, or the logits of its classes."""
    if engine._slot.get().plan.task == "classify":
        return np.array([row.probs for row in engine.classify(texts, raw_scores=True).data])
    return np.array([row.embedding for row in engine.embeddings.create(input=texts).data])


def relative_error(actual, expected):
    """Of the worst row."""
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


class ArrayModel:
    """A hand-traced program with its weights in memory."""

    description = "arrays"

    def __init__(self, tracer):
        self.tracer = tracer
        self._weights = {}
        self.programs = {}

    def weight(self, values, format="f32", role="layer"):
        if isinstance(values, Matrix):
            return self.in_parts((values, None), role=role)
        values = values.astype(np.float32)
        if values.ndim == 2 and format == "f32":  # The quantizer would refuse a NaN.
            return self.weight(Matrix(RECIPES[format].layers, values), role=role)
        if values.ndim == 2:
            return self.weight(quantize(values, RECIPES[format].layers), role=role)
        return self._declare(values, len(values), None, role)

    def in_parts(self, *matrices_and_orders, role="layer"):
        """One matrix, whose parts have their own formats and column orders."""
        parts = [
            WeightPart(len(matrix), matrix.format, lambda matrix=matrix: [matrix], order)
            for matrix, order in matrices_and_orders
        ]
        columns = matrices_and_orders[0][0].codes.shape[1]
        return self._declare(parts, sum(part.rows for part in parts), columns, role)

    def stack(self, members):
        """Turns matrices that were declared into the members of a stack."""
        first, *_ = [self.tracer.weights.pop(name) for name in members]
        segments = {f"w{len(self._weights)}.{{}}": first.rows}
        stack = self.tracer.weight(segments, first.columns, members=len(members))
        for index, name in enumerate(members):
            self._weights[self.tracer.weights[stack].member(index)[0]] = self._weights[name]
        return stack

    def _declare(self, weight, rows, columns, role):
        name = self.tracer.weight({f"w{len(self._weights)}": rows}, columns, role)
        self._weights[name] = weight
        return name

    def input(self, rows):
        """Token i then stands for row i."""
        return self.tracer.embed(self.weight(rows))

    def plan(self, result, cache="f16"):
        if "main" not in self.programs:
            picked = self.tracer.output_rows(result) if result.rows == "tokens" else result
            self.programs["main"] = self.tracer.program(picked)
        state = tuple(self.tracer.state)
        plan = ModelPlan(self.programs, self.tracer.weights, state, 1024, result.width)
        return plan.with_cache_format(cache)

    def load(self, result, device, cache="f16"):
        plan = self.plan(result, cache)
        return open_device(device, None).load(plan, self, roomy(plan))

    def digest(self):
        return None

    def vector(self, name):
        return self._weights[name]

    parts = vector
