"""The pass that cuts a plan into pipeline stages, and the choice of the cuts."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.support.executors import ArrayModel, logits_in_chunks, one_sequence, roomy
from tests.support.families import FAMILIES
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.reference.backend import ReferenceBackend
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.tracer import Tracer
from tokenmill.loading.checkpoints import open_model
from tokenmill.parallel.partition import block_edges, partition
from tokenmill.parallel.stage import Stage, step_message
from tokenmill.parallel.stages import stage_capacity, stage_of

TOKENS = list(range(5, 30))
SMALL = Capacity(rows=64, out_rows=4, pages=(8,))
PLENTY = 10**12
DECODERS = [name for name, own in FAMILIES.items() if own.kind in ("CausalLM", "ImageTextToText")]


@pytest.mark.parametrize("name", DECODERS)
def test_every_cut_of_every_decoder_keeps_the_bits(family_folder, name):
    model, backend = open_model(str(family_folder(name))), CpuBackend(1)
    plan, weights = model.plan, model.weights
    spans = pairwise(block_edges(plan, 2))
    stages = [Stage(n, backend, plan, weights, span, roomy(plan)) for n, span in enumerate(spans)]
    logits = []
    for start, stop in pairwise([0, 20, 21, len(TOKENS)]):
        message = step_message(0, one_sequence(TOKENS[start:stop], start), None)
        for stage in stages:
            message = stage.handle(message)
        logits.append(message.arrays["logits"].copy())
    whole = logits_in_chunks(backend.load(plan, weights, roomy(plan)), TOKENS)
    np.testing.assert_array_equal(np.vstack(logits), whole)


def test_inputs_of_every_layer_cross_the_cuts_and_a_shared_cache_does_not():
    """As in Gemma 4, with positions on two axes. The second layer reads the first one's cache."""
    random, model = np.random.default_rng(0), ArrayModel(Tracer())
    trace, style = model.tracer, AttentionStyle(8, 0.3)
    x, layer_inputs = (model.input(random.normal(size=(9, width))) for width in (8, 32))
    rotation = trace.emit(Rotation((1, 0.1), 1, trace.emit(Input("axes", 2, "i32")), (1, 0)))
    for index, own in enumerate(layer_inputs.split(8, 8, 8, 8)):
        queries = trace.rope(trace.multiply(x, own), rotation, 8)
        if index != 1:
            slot = trace.cache_slot(1, style)
        x = trace.add(x, trace.attention(queries, 1 if index == 1 else (x, x), style, slot))
    plan, backend = model.plan(x), ReferenceBackend()
    spans = pairwise(block_edges(plan, 2))
    stages = [Stage(n, backend, plan, model, span, roomy(plan)) for n, span in enumerate(spans)]
    assert [stage.page_sizes[0] // 1024 for stage in stages] == [1, 1, 1, 0]

    batch = replace(one_sequence(range(9)), inputs={"axes": random.integers(0, 9, (9, 2), "i4")})
    message, carried = step_message(0, batch, None), []
    for stage in stages:
        message = stage.handle(message)
        carried.append(sum(name.startswith("input value") for name in message.arrays))
    assert carried == [2, 2, 1, 0]
    whole = backend.load(plan, model, roomy(plan)).forward(batch)
    np.testing.assert_array_equal(message.arrays["logits"], whole)


@pytest.fixture(scope="module")
def smol_model(smol_folder):
    return open_model(str(smol_folder))


def footprints(model, memories):
    backend, plan = CpuBackend(1), model.plan
    return [
        backend.footprint(stage_of(plan, span), model.weights, stage_capacity(plan, span, SMALL))
        for span in partition(backend, plan, model.weights, SMALL, memories)
    ]


def test_stages_hold_only_their_own_layers(smol_model):
    whole = CpuBackend(1).footprint(smol_model.plan, smol_model.weights, SMALL)
    stages = footprints(smol_model, [PLENTY] * 3)
    embedding = 2 * 49152 * 576  # It is also the output head, so two stages hold it.
    assert sum(one.weights for one in stages) == pytest.approx(whole.weights + embedding, rel=1e-3)
    assert sum(one.pages[0] for one in stages) == pytest.approx(whole.pages[0], rel=0.02)
    work = [stages[0].weights - embedding, stages[1].weights, stages[2].weights]
    assert max(work) < 1.1 * min(work)


@pytest.mark.parametrize("small", [0, 1])
def test_a_host_with_little_memory_takes_what_fits(smol_model, small):
    memories = [PLENTY, PLENTY]
    memories[small] = 100_000_000
    size = footprints(smol_model, memories)[small].total(SMALL.pages)
    assert 90_000_000 < size <= 100_000_000
    memories[small] = size - 1
    assert footprints(smol_model, memories)[small].total(SMALL.pages) < size


def test_hosts_that_are_all_too_small_are_filled_alike(smol_model):
    first, second = footprints(smol_model, [100_000_000, 200_000_000])
    assert second.total(SMALL.pages) / first.total(SMALL.pages) == pytest.approx(2, rel=0.1)
