"""On every back end, a node of a tree of drafts gives what its path gives as a line."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.devices import rounding_of
from tests.support.executors import ArrayModel, one_sequence, relative_error
from tests.support.traffic import limits_of
from tokenmill.backends.batch_slices import rows_of
from tokenmill.engine.speculation.heads import HiddenStates
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.tracer import Tracer
from tokenmill.scheduler.draft_pages import add_node, settle_draft
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work

# The root is in slot 13, so branches start before, at and after the start of a page.
PROMPT = list(range(10, 24))
PATHS = [(1,), (2,), (1, 3), (2, 4), (2, 5), (2, 5, 6), (2, 5, 7), (2, 5, 7, 8), (2, 5, 7, 9)]
ACCEPTED = [2, 5, 7, 9]
LIMITS = limits_of(1, 64, pages=32)


def attention_layer(device, cache="f16"):
    """Token i has the query, key and value of row i of a random table."""
    model, style = ArrayModel(Tracer()), AttentionStyle(16, 0.25, slopes=(0.1, 0.0))
    queries, *cached = model.input(np.random.default_rng(0).normal(size=(24, 64))).split(32, 16, 16)
    result = model.tracer.attention(queries, cached, style, model.tracer.cache_slot(1, style))
    return model.load(result, device, cache)


def plan_tree(forward):
    """Computes the prompt up to the root. The scheduler's pages are not those of `one_sequence`."""
    scheduler, sequence = Scheduler(LIMITS), Sequence(PROMPT[:-1], b"", 0)
    scheduler.add(sequence)
    plan = scheduler.plan()
    forward(plan.batch())
    scheduler.commit(plan)
    sequence.tokens.append(PROMPT[-1])
    plan = scheduler.plan()
    nodes = {(): DraftNode.root_of(sequence)}
    for path in PATHS:
        nodes[path] = add_node(scheduler.groups, plan, plan.work[0], nodes[path[:-1]], path[-1])
    return scheduler, plan


def accept(scheduler, plan):
    (work,) = plan.work
    scheduler.commit(plan)
    work.sequence.tokens += [*ACCEPTED, 0]
    settle_draft(scheduler.groups, work, len(ACCEPTED))
    scheduler.commit(StepPlan([Work(work.sequence, work.end, work.end + len(ACCEPTED), range(0))]))
    scheduler.check()


def run_in_slices(executor, batch, cut):
    """As a GPU does when a batch is too large for it."""
    first = replace(rows_of(batch, 0, cut), copies=batch.copies)
    parts = [first, rows_of(batch, cut, len(batch.tokens))] if cut < len(batch.tokens) else [batch]
    return np.vstack([executor.forward(part).copy() for part in parts])


def check_tree(device, cache, cut):
    executor = attention_layer(device, cache)
    scheduler, plan = plan_tree(executor.forward)
    (work,) = plan.work
    assert len(plan.batch().tokens) == 1 + len(PATHS)
    actual = [run_in_slices(executor, plan.batch(), cut)]
    paths = [[], *(node.guessed_tokens() for node in work.draft), [*ACCEPTED, 0]]

    accept(scheduler, plan)
    actual.append(executor.forward(scheduler.plan().batch()).copy())

    # The CPU must give its own bits. An emulated GPU is too slow to compute every path again.
    judge = executor if device == "cpu" else attention_layer("reference", cache)
    expected = [judge.forward(one_sequence(PROMPT + path))[-1].copy() for path in paths]
    error = relative_error(np.vstack(actual), np.array(expected))
    assert error <= (0 if device == "cpu" else max(1e-5, rounding_of(device)))


@pytest.mark.parametrize(
    ("cache", "cut"), [("f16", 10), ("f16", 4), ("q16", 10), ("q8", 10), ("q4", 10)]
)
def test_a_tree_and_the_step_after_it(device, cache, cut):
    check_tree(device, cache, cut)


@pytest.mark.parametrize("cache", ["f16", "q8"])
def test_a_tree_on_the_reference(cache):
    check_tree("reference", cache, 10)


def test_a_head_finds_the_states_of_the_accepted_path():
    states = HiddenStates(LIMITS, width=1)

    def store_tokens_as_states(batch):
        states.store(batch, batch.tokens[:, None].astype(np.float32))

    scheduler, plan = plan_tree(store_tokens_as_states)
    store_tokens_as_states(plan.batch())
    accept(scheduler, plan)
    pages, expected = plan.work[0].sequence.block_tables[0].pages, PROMPT + ACCEPTED
    assert states.read(pages, 0, len(expected))[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("extra_pages", "message"),
    [
        ([[[64], [-1]]], "extra page 64 is outside"),
        ([[[-2], [-1]]], "extra page -2 is outside"),
        ([[[3]]], "each token needs a row of extra pages"),
    ],
)
def test_the_cpu_checks_extra_pages(extra_pages, message):
    with pytest.raises(ValueError, match=message):
        attention_layer("cpu").forward(
            replace(one_sequence([1, 2]), extra_pages=indices(extra_pages))
        )
