"""Every case of every operation, on every instruction set and back end.

A back end that lists the operation must agree with the reference. Any other must refuse it by name.
"""

import importlib
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from tests.conformance import cases_latent, cases_sparse  # noqa: F401
from tests.conformance.cases import CASES
from tests.support.devices import HALF_DEVICE, REAL, WORD_ROUNDING, open_device
from tests.support.executors import one_sequence, relative_error, roomy
from tests.support.ranks import groups_of
from tests.support.rounding import bound_of_rounding
from tokenmill import ModelLoadError
from tokenmill.backends.cpu import lowering as cpu
from tokenmill.backends.reference import formulas as reference
from tokenmill.backends.torch import plain as torch
from tokenmill.backends.wgpu import lowering as webgpu
from tokenmill.contracts.batch import Batch
from tokenmill.ir import ops
from tokenmill.ir.arrays import indices
from tokenmill.parallel.sharding import shard_of

# A case whose results cancel so much that it needs more would let wrong ones pass too.
LOOSEST_BOUND = 0.5
BY_NAME = {case.name: case for case in CASES}
FIRST_CASES = {case.op: case for case in reversed(CASES)}
RECURRENT_OPS = {
    op
    for op, case in FIRST_CASES.items()
    if any(group.kind == "recurrent" for group in case.build()[0].tracer.state)
}


def name_of(case):
    return case.name


def results_of(executor, trial):
    if trial.source is not None:
        list(executor.encode("source", trial.source, 10))
    return np.vstack([executor.forward(batch).copy() for batch in trial.batches])


@cache
def expected_of(name, is_emulated):
    model, trial = BY_NAME[name].build(is_emulated)
    return results_of(model.load(trial.result, "reference", trial.cache), trial)


def plans_and_weights(model, trial):
    """Of each rank."""
    plan = model.plan(trial.result, trial.cache)
    if trial.ranks == 1:
        return [(plan, model)]
    shards = (shard_of(plan, model, rank, trial.ranks) for rank in range(trial.ranks))
    return [(shard.plan, shard.weights) for shard in shards]


def results_on_ranks(device, ranks, trial):
    def run(rank, group):
        plan, weights = rank
        # Back ends with equally many threads would take turns on one pool.
        threads = 1 + group.rank if device == "cpu" else None
        executor = open_device(device, threads).load(plan, weights, roomy(plan), group)
        return results_of(executor, trial), executor

    groups = groups_of(len(ranks), share_host=True)
    with ThreadPoolExecutor(len(ranks)) as pool:
        finished = list(pool.map(run, ranks, groups))
    for group in groups:
        group.close()
    return [results for results, _ in finished]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_operation(device, case):
    is_emulated = device in ("triton", "vulkan", HALF_DEVICE) and not REAL
    model, trial = case.build(is_emulated)
    backend, ranks = open_device(device), plans_and_weights(model, trial)
    plan, weights = ranks[0]
    if backend.refusal(plan) is not None:
        with pytest.raises(ModelLoadError, match=r"cannot run .*(the operation \w+|q\d+ KV cache)"):
            backend.load(plan, weights, roomy(plan))
        return
    if trial.ranks == 1:
        results = [results_of(backend.load(plan, weights, roomy(plan)), trial)]
    else:
        results = results_on_ranks(device, ranks, trial)
    expected = expected_of(case.name, is_emulated)

    def run_reference():
        return results_of(model.load(trial.result, "reference", trial.cache), trial)

    for actual in results:
        if trial.absolute is not None:
            coarseness = 1 if device == "cpu" else 10  # Of a GPU's exponentials.
            np.testing.assert_allclose(
                actual, expected, coarseness * trial.tolerance, trial.absolute
            )
        elif trial.tolerance == 0:
            np.testing.assert_array_equal(actual, expected)
        else:
            rounding = WORD_ROUNDING if device == "cpu" and trial.cache != "f16" else 0
            whole = model.plan(trial.result, trial.cache)
            rounding += bound_of_rounding(backend, whole, model, run_reference, expected)
            assert rounding < LOOSEST_BOUND
            assert relative_error(actual, expected) < max(trial.tolerance, rounding)


@pytest.fixture(scope="module")
def plans():
    """Each case's operation, with rank 0's plan. One format stands for all."""
    cases = [case for case in CASES if case.parameters.get("format", "f32") == "f32"]
    return [(case.op, plans_and_weights(*case.build())[0][0]) for case in cases]


def exercised(plans):
    """The operations that the plans are cases of, and their options, as pairs."""
    found = set()
    for kind, plan in plans:
        for op in (op for own in plan.programs.values() for op in own.ops if type(op) is kind):
            found |= {(kind, None), *((kind, name) for name, used in op.options().items() if used)}
    return found


def test_every_operation_and_option_has_a_case(plans):
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    wanted = {
        (kind, None) for kind in ops.Op.__subclasses__() if kind.__module__.startswith("tokenmill")
    }
    for _, plan in plans:
        wanted |= {(type(op), name) for op in plan.programs["main"].ops for name in op.options()}
    assert wanted - exercised(plans) == set()


@pytest.mark.parametrize("module", [reference, cpu, torch, webgpu], ids=lambda m: m.__name__)
def test_all_that_a_back_end_lists_has_a_case_that_it_accepts(plans, module):
    table = module.OPERATIONS
    listed = {(kind, name) for kind, names in table.options.items() for name in (None, *names)}
    accepted = [(kind, plan) for kind, plan in plans if table.refusal(plan) is None]
    assert listed - exercised(accepted) == set()


def test_webgpu_runs_all_but_the_exchanges_between_ranks(plans):
    refused = {webgpu.refusal(plan.with_cache_format("f16")) for _, plan in plans}
    assert all(reason.startswith("tensor parallelism") for reason in refused - {None})


def recurrent_batch(*sequences, writes=()):
    """Each sequence is its tokens, its past length, its own page and the page that it reads."""
    tokens, past_lens, pages, reads = zip(*sequences, strict=True)
    positions = [past + np.arange(len(own)) for own, past in zip(tokens, past_lens, strict=True)]
    return Batch(
        tokens=indices(np.concatenate(tokens)),
        positions=indices(np.concatenate(positions)),
        row_starts=indices(np.cumsum([0, *map(len, tokens)])),
        past_lens=indices(past_lens),
        block_tables=(indices(pages).reshape(-1, 1),),
        out_rows=indices(range(sum(map(len, tokens)))),
        state_reads=indices([reads]),
        state_writes=indices([(0, row, page) for row, page in writes]).reshape(-1, 3),
    )


def check_going_back(device, case):
    model, trial = case.build()
    executor = model.load(trial.result, device)
    a, b = list(range(12)), list(range(12, 20))
    steps = [
        recurrent_batch((a, 0, 1, -1), (b, 0, 2, -1), writes=[(3, 5), (3, 6), (11, 7), (12, 8)]),
        recurrent_batch(
            ([20, 21], 4, 9, 5),
            ([22], 8, 2, -1),
            ([23], 1, 10, 8),
            ([24], 4, 11, 5),
            ([25], 12, 1, 7),
            writes=[(0, 12)],
        ),
        recurrent_batch(([26], 4, 5, -1), ([27], 6, 9, -1), ([28], 4, 6, 6), ([29], 5, 13, 12)),
    ]
    lines = [
        *([[], a], [[], b]),
        *([a[:4], [20, 21]], [b, [22]], [b[:1], [23]], [a[:4], [24]], [a, [25]]),
        *([a[:4], [26]], [[*a[:4], 20, 21], [27]], [a[:4], [28]], [[*a[:4], 20], [29]]),
    ]
    actual = np.vstack([executor.forward(batch).copy() for batch in steps])
    expected = [
        executor.forward(one_sequence(past + new))[len(past) :].copy() for past, new in lines
    ]
    np.testing.assert_allclose(actual, np.vstack(expected), 0, 0 if device == "cpu" else 2e-6)


RECURRENT_CASES = pytest.mark.parametrize(
    "case", [case for case in CASES if case.op in RECURRENT_OPS], ids=name_of
)


@RECURRENT_CASES
def test_recurrent_state_goes_back_to_a_written_page(device, case):
    check_going_back(device, case)


@RECURRENT_CASES
def test_recurrent_state_goes_back_on_the_reference(case):
    check_going_back("reference", case)
