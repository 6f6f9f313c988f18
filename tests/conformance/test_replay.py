"""Padded steps and their graphs. Without a GPU, the graphs are emulated."""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.conformance.test_models import tolerance
from tests.support.checkpoints import quiet_engine
from tests.support.devices import REAL, let_engines_open, open_device
from tests.support.executors import relative_error
from tests.support.families import FAMILIES
from tests.support.faults import core_of
from tests.support.graphs import CountingRecorder, EmulatedGraphs
from tests.support.images import about, noise
from tokenmill import GenerationError
from tokenmill.backends.torch import executor as torch_executor
from tokenmill.backends.torch import graphs
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops import NUMPY_TYPES
from tokenmill.ir.ops.input import inputs_of
from tokenmill.loading.checkpoints import open_model

PLAIN = REAL if REAL and REAL.startswith(("cuda", "rocm")) else "torch-graphs"
KERNELS = PLAIN if REAL else "triton-graphs"
DECODERS = [
    name for name, family in FAMILIES.items() if family.kind in ("CausalLM", "ImageTextToText")
]
SEEING = ["llava", "qwen3_5 with pictures", "gemma3 vision", "gemma4 vision small"]
SCORED = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(autouse=True)
def recorder(monkeypatch):
    """Counts the graphs, which on a GPU are real."""
    counting, real_for = CountingRecorder(), graphs.recorder_for
    monkeypatch.setattr(
        graphs, "recorder_for", lambda target: counting.around(real_for(target) or EmulatedGraphs())
    )
    let_engines_open(monkeypatch)
    return counting


def steps_of(plan):
    """Each shape comes again with other sequences, lengths and pages, so that it is replayed."""
    random, pasts = np.random.default_rng(0), [0, 0, 0]
    pages = random.permutation(12).reshape(3, 4).astype(np.int32)
    for counts in ({0: 15, 1: 2}, {2: 16, 0: 1, 1: 3}, {1: 1, 2: 1, 0: 1}, {0: 1, 1: 1, 2: 1}):
        starts = indices(np.cumsum([0, *counts.values()]))
        positions = indices([pasts[own] + n for own, count in counts.items() for n in range(count)])
        yield Batch(
            tokens=indices(random.integers(5, 200, len(positions))),
            positions=positions,
            row_starts=starts,
            past_lens=indices([pasts[own] for own in counts]),
            block_tables=(pages[list(counts)],) * len(plan.state),
            out_rows=starts[1:] - 1,
            inputs={
                name: positions[:, None].repeat(value.width, 1).astype(NUMPY_TYPES[value.dtype])
                for name, value in inputs_of(plan.programs["main"]).items()
            },
        )
        for own, count in counts.items():
            pasts[own] += count


def check_replays(folder, device, recorder):
    model = open_model(str(folder))
    capacity = Capacity(rows=40, out_rows=4, pages=(12,) * len(model.plan.state))
    results = []
    for name in ("cpu", device):
        executor = open_device(name).load(model.plan, model.weights, capacity)
        results.append(np.vstack([executor.forward(own).copy() for own in steps_of(model.plan)]))
    assert relative_error(*results) < tolerance(device)
    assert recorder.replays == recorder.graphs >= 2


@pytest.mark.parametrize("name", ["llama", "qwen3_next", "deepseek_v4"])
def test_replayed_stretches_give_the_cpus_logits(family_folder, recorder, name):
    check_replays(family_folder(name), PLAIN, recorder)


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_every_family_can_be_replayed(family_folder, recorder, name):
    check_replays(family_folder(name), PLAIN, recorder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_next", "granitemoehybrid", "deepseek_v3"])
def test_kernels_can_be_replayed_on_padded_batches(family_folder, recorder, name):
    check_replays(family_folder(name), KERNELS, recorder)


def test_a_sampler_without_memory_fails_its_requests_and_spares_the_engine(tiny):
    def sample(*given, usual=torch_executor.sample):
        if next(calls) == 3:  # It is a chained step's, which starts as the one before is collected.
            raise torch.OutOfMemoryError
        return usual(*given)

    calls = iter(range(1000))
    with quiet_engine(tiny, device=PLAIN, speculative_mode="disable") as engine:
        expected = engine.completions.create(prompt="a b c", max_tokens=8, **SCORED).choices
        with (
            mock.patch.object(torch_executor, "sample", sample),
            pytest.raises(GenerationError, match="ran out of memory"),
        ):
            engine.completions.create(prompt="d e f", max_tokens=8, **SCORED)
        again = engine.completions.create(prompt="a b c", max_tokens=8, **SCORED).choices
        assert again[0].text == expected[0].text
        core_of(engine).scheduler.check()


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in SEEING)]
)
def test_steps_with_a_picture_are_replayed_too(family_folder, recorder, name):
    def scores(engine, seed):
        options = {"max_tokens": 5, "temperature": 0, "logprobs": True}
        reply = engine.chat.completions.create(messages=about(noise(seed), "a"), **options)
        return [token.logprob for token in reply.choices[0].logprobs.content]

    folder, options = (
        family_folder(name),
        {"speculative_mode": "disable", "prefix_cache_mode": "disable"},
    )
    with quiet_engine(folder, device="cpu", **options) as engine:
        expected = scores(engine, 1)
    with quiet_engine(folder, device=PLAIN, **options) as engine:
        scores(engine, 0)
        scores(engine, 2)  # The first prompt was cut where its time was not yet known.
        replayer = core_of(engine)._executor._replayer
        with mock.patch.object(replayer, "_launch", side_effect=AssertionError("not replayed")):
            np.testing.assert_allclose(scores(engine, 1), expected, atol=0.1 if REAL else 0.01)
    assert recorder.replays
