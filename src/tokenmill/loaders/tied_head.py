"""Tells whether a checkpoint that ties its head to its embedding stores another head after all."""

from functools import partial

import numpy as np

from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.digest import remembered
from tokenmill.loaders.tensors import Tensor, TensorStore, shape_of
from tokenmill.loaders.weights import slab_ranges


def differing_head(store: TensorStore, plan: ModelPlan) -> Tensor | None:
    """The answer is kept with the files' digests, so that a warm start reads neither table."""
    for spec in (spec for spec in plan.weights.values() if spec.copies):
        store.adopt(plan.naming)
        for name in filter(store.has, spec.copies):
            shape = shape_of(spec.rows, spec.columns)
            head, embedding = store.tensor(name, shape), store.tensor(spec.name, shape)
            question = f"{head.origin.name} equals {embedding.origin.name}"
            compare = partial(_compare, head, embedding, spec.columns or 1)
            if remembered([head.origin.path, embedding.origin.path], question, compare) != "equal":
                return head
    return None


def _compare(head: Tensor, embedding: Tensor, columns: int) -> str:
    for rows in slab_ranges(0, head.rows, columns):
        own, tied = (tensor.read(*rows).dequantize() for tensor in (head, embedding))
        if not np.array_equal(own, tied, equal_nan=True):
            return "different"
    return "equal"
