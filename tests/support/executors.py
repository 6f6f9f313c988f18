"""Running a back end without the engine."""

import uuid
from itertools import pairwise

import numpy as np

from tokenmill.backends.select import open_backend
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch, pages_for
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import read_checkpoint
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.models.registry import plan_model
from tokenmill.quant.formats import INTEGER_BITS, FloatMatrix, float_type
from tokenmill.quant.quantize import quantize

ROOMY = Capacity(rows=1024, out_rows=1024, pages=64)


def load_executor(folder, device="cpu", quantization=None, threads=None, capacity=ROOMY):
    plan = plan_model(read_checkpoint(folder).config)
    weights = CheckpointWeights(folder, plan, quantization)
    return open_backend(device, threads).load(plan, weights, capacity)


def one_sequence(tokens, start=0):
    """A batch that gives logits for every token. Its pages run backwards, to be out of order."""
    rows = len(tokens)
    pages = ROOMY.pages - 1 - np.arange(pages_for(start + rows), dtype=np.int32)
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.arange(start, start + rows, dtype=np.int32),
        row_starts=np.array([0, rows], np.int32),
        past_lens=np.array([start], np.int32),
        page_tables=(pages[None],),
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

    def __init__(self, tracer):
        self.tracer = tracer
        self._arrays = {}
        self._formats = {}

    def weight(self, values, format="f32"):
        columns = values.shape[1] if values.ndim == 2 else None
        name = self.tracer.weight({f"w{len(self._arrays)}": len(values)}, columns)
        self._arrays[name] = values.astype(np.float32)
        self._formats[name] = format
        return name

    def input(self, rows):
        """Token i then stands for row i."""
        return self.tracer.embed(self.weight(rows))

    def load(self, result, device):
        programs = {"main": self.tracer.program(self.tracer.output_rows(result))}
        plan = ModelPlan(programs, self.tracer.weights, tuple(self.tracer.state), 1024)
        return open_backend(device, None).load(plan, self, ROOMY)

    def digest(self):
        return uuid.uuid4().hex

    def format(self, name):
        return self._formats[name]

    def vector(self, name):
        return self._arrays[name]

    def slabs(self, name):
        format = self._formats[name]
        if format in INTEGER_BITS:
            yield quantize(self._arrays[name], INTEGER_BITS[format])
        else:
            yield FloatMatrix(self._arrays[name].astype(float_type(format)))
