"""Padded steps, their graphs, chained steps and the warm-up, with CUDA's part emulated."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.api.test_lora import make_adapter
from tests.conformance.test_models import tolerance
from tests.invariance.test_speculation import TIGHT, replies, varied_requests
from tests.support.checkpoints import quiet_engine
from tests.support.devices import REAL, let_engines_open, open_device
from tests.support.executors import relative_error
from tests.support.families import FAMILIES
from tests.support.faults import core_of
from tests.support.graphs import CountingRecorder, EmulatedGraphs, stubbed_kernels
from tests.support.images import about, noise
from tokenmill import Engine, EngineConfig, GenerationError
from tokenmill.backends.torch import executor as torch_executor
from tokenmill.backends.torch import graphs
from tokenmill.backends.torch.padding import BlockTable
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops import NUMPY_TYPES
from tokenmill.ir.ops.input import inputs_of
from tokenmill.loading.checkpoints import open_model

PLAIN, KERNELS = REAL or "torch-graphs", REAL or "triton-graphs"
DECODERS = [
    name for name, family in FAMILIES.items() if family.kind in ("CausalLM", "ImageTextToText")
]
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


@pytest.mark.parametrize("family", ["gemma3", "qwen3_next"])
@pytest.mark.parametrize("drafts", ["disable", "ngram"])
def test_chained_steps_give_the_replies_of_single_ones(family_folder, monkeypatch, family, drafts):
    """Grammars, penalties and seeds take part, and stay in step with the chained tokens."""
    requests = [own | {"logprobs": None, "echo": False} for own in varied_requests(6)]
    with quiet_engine(family_folder(family), device="cpu") as engine:
        expected = replies(engine, requests, 1)
    chained, submit = [], torch_executor.TorchExecutor.submit

    def counting(executor, batch, sampling):
        chained.append(batch.token_sources is not None)
        return submit(executor, batch, sampling)

    monkeypatch.setattr(torch_executor.TorchExecutor, "submit", counting)
    with quiet_engine(
        family_folder(family), device="torch-graphs", speculative_mode=drafts, **TIGHT
    ) as engine:
        assert replies(engine, requests) == expected
        assert (engine.metrics()["draft_tokens_sum"] > 0) == (drafts == "ngram")
    assert sum(chained) >= 5


def test_lookup_that_finds_nothing_leaves_a_chained_row_its_recurrent_page(family_folder):
    texts = []
    for device in ("cpu", "torch-graphs"):
        with quiet_engine(family_folder("qwen3_next"), device=device) as engine:
            options = {"max_tokens": 20, "ignore_eos": True, "frequency_penalty": 2, "seed": 0}
            texts.append(engine.completions.create(prompt="a b", **options).choices[0].text)
    assert texts[0] == texts[1]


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


def test_steps_with_a_picture_are_replayed_too(family_folder, recorder):
    def scores(engine, seed):
        options = {"max_tokens": 2, "temperature": 0, "logprobs": True}
        reply = engine.chat.completions.create(messages=about(noise(seed), "a"), **options)
        return [token.logprob for token in reply.choices[0].logprobs.content]

    folder, options = family_folder("llava"), {"prefix_cache_mode": "disable"}
    with quiet_engine(folder, device="cpu", **options) as engine:
        expected = scores(engine, 1)
    with quiet_engine(folder, device=PLAIN, **options) as engine:
        scores(engine, 0)
        replayer = core_of(engine)._executor._replayer
        with mock.patch.object(replayer, "_launch", side_effect=AssertionError("not replayed")):
            np.testing.assert_allclose(scores(engine, 1), expected, atol=0.1 if REAL else 0.01)
    assert recorder.replays


def test_only_changed_entries_of_a_block_table_are_uploaded():
    target = Target(torch.device("cpu"), torch.float32, False, True)
    table, pages = BlockTable(4, 100, target), np.arange(300, dtype=np.int32).reshape(3, 100)
    table.update(1, pages)
    pages[2, 99] = 7
    with mock.patch.object(Target, "upload", autospec=True, side_effect=Target.upload) as upload:
        table.update(1, pages)
        table.update(1, pages[:2, :50])
    assert [call.args[1].size for call in upload.call_args_list] == [2]
    np.testing.assert_array_equal(table.on_device[1:, :100], pages)


def varied_traffic(engine, **options):
    sampling = [{"temperature": 0}, {"logprobs": 3}, {"top_p": 0.5}, {"top_k": 5, "min_p": 0.1}]
    sampling += [{"frequency_penalty": 1, "typical_p": 0.5}]
    for number, (prompts, length) in enumerate([(1, 1), (1, 200), (3, 17), (17, 5), (2, 64)]):
        prompt = [[5 + own] * (length + own) for own in range(prompts)]
        engine.completions.create(
            prompt=prompt, max_tokens=4, ignore_eos=True, **sampling[number], **options
        )


def embeddings(engine):
    for texts in (["a"], ["a b c"] * 5, ["a b c d e f g " * 4] * 3):
        engine.embeddings.create(input=texts)


@pytest.mark.parametrize(
    ("family", "quantization", "cache"),
    [
        ("llama", "q4", "f16"),
        pytest.param("llama", "bf16", "q8", marks=pytest.mark.slow),
        pytest.param("qwen3_next", "q4", "f16", marks=pytest.mark.slow),
        pytest.param("granitemoehybrid", "q8", "f16", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "q4", "f16", marks=pytest.mark.slow),
        pytest.param("t5", "q8", "f16", marks=pytest.mark.slow),
        pytest.param("bert", "q8", "auto", marks=pytest.mark.slow),
    ],
)
def test_no_kernel_compiles_after_the_warm_up(
    family_folder, tmp_path, monkeypatch, family, quantization, cache
):
    def warming(*_):
        backend = open_device("triton-graphs")
        backend._target, backend.warms_up = replace(backend._target, half=torch.bfloat16), True
        return backend

    let_engines_open(monkeypatch, warming)
    monkeypatch.setattr(graphs, "recorder_for", lambda target: None)  # Every launch is then seen.
    folder, lora, variants = family_folder(family), {}, []
    if family == "llama":
        make_adapter(folder, tmp_path)
        lora = {"tuned": tmp_path}
    config = EngineConfig(
        verbose=False, max_num_sequence=17, prefill_chunk_size=100, kv_cache_dtype=cache
    )
    options = {"engine_config": config, "lora": lora, "quantization": quantization}
    with stubbed_kernels(variants.append), Engine(folder, device="torch-cpu", **options) as engine:
        compiled = set(variants)
        variants.clear()
        (embeddings if family == "bert" else varied_traffic)(engine)
        if lora:
            varied_traffic(engine, model="tuned")
    assert len(set(variants)) >= 3
    assert set(variants) - compiled == set()
