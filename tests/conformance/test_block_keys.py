"""The cache with a key for each block, in long contexts and in trees of drafts."""

from dataclasses import replace

import numpy as np
import pytest

from tests.conformance.test_trees import PROMPT, plan_tree
from tests.support.devices import open_device
from tests.support.executors import ArrayModel, one_sequence, relative_error, roomy
from tokenmill.backends.batch_slices import rows_of
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.state import pages_for
from tokenmill.ir.tracer import Tracer


def sparse_layer(tokens, top_k, stride):
    """The indexer's small whole numbers give the same scores in any order of summing."""
    model, random = ArrayModel(Tracer()), np.random.default_rng(0)
    indexed = model.input(random.integers(-3, 4, (tokens, 26))).split(16, 8, 2)
    places = model.tracer.emit(Indexer(*indexed, top_k, stride))
    queries, keys = model.input(random.normal(size=(tokens, 24))).split(16, 8)
    sinks = model.weight(random.normal(size=2))
    result = model.tracer.emit(BlockAttention(queries, keys, 0.3, stride, None, places, sinks))
    return model, model.tracer.add(result, queries)


def test_a_context_that_several_threads_score():
    length = 1300
    model, result = sparse_layer(length, top_k=40, stride=1)
    plan = model.plan(result)
    capacity = replace(roomy(plan), pages=(pages_for(length) + 1,))
    table = indices([range(pages_for(length), 0, -1)])
    whole = replace(one_sequence(range(length)), block_tables=(table,))

    def results(device, threads, step):
        executor = open_device(device, threads).load(plan, model, capacity)
        starts = range(0, length, step)
        batches = (rows_of(whole, start, min(length, start + step)) for start in starts)
        return np.vstack([executor.forward(batch).copy() for batch in batches])

    alone = results("cpu", 1, 433)
    assert relative_error(alone, results("reference", None, 433)) < 1e-5
    assert results("cpu", 3, 259).tobytes() == alone.tobytes()


@pytest.mark.parametrize("backend", ["reference", "cpu", "torch-cpu"])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_node_of_a_tree_gives_what_its_path_does(backend, stride):
    model, result = sparse_layer(24, top_k=4, stride=stride)
    executor = model.load(result, backend)
    _, plan = plan_tree(executor.forward)
    actual = executor.forward(plan.batch()).copy()
    paths = [[], *(node.guessed_tokens() for node in plan.work[0].draft)]
    expected = [executor.forward(one_sequence(PROMPT + path))[-1].copy() for path in paths]
    assert relative_error(actual, np.array(expected)) <= (0 if backend == "cpu" else 1e-6)
