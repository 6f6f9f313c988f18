"""Engines whose pipeline stages are real processes."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import transformers

from tests.api.test_lora import make_adapter
from tests.invariance.test_speculation import TIGHT, replies, varied_requests
from tests.parallel.test_ranks import GREEDY, LEADER, TOKEN, join, ranks_of
from tests.support.checkpoints import make_checkpoint, quiet_engine
from tests.support.faults import core_of, wait_until
from tests.support.heads import KINDS
from tests.support.images import about, noise
from tests.support.namespaces import ip, isolated, other_host
from tests.support.servers import running_server
from tokenmill import (
    ConfigError,
    Engine,
    EngineConfig,
    EngineDeadError,
    GenerationError,
    ModelLoadError,
)
from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import StepError
from tokenmill.loading import rank_main
from tokenmill.loading.load import prepare_model
from tokenmill.loading.sizing import MemoryQuota

TWO = {"pipeline_parallel_stages": 2}
THREE = {"pipeline_parallel_stages": 3}
REQUESTS = varied_requests(12)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


def replies_alone(folder, **config):
    with quiet_engine(folder, speculative_mode="disable", **config) as engine:
        return replies(engine, REQUESTS, 1)


def most_in_flight(engine):
    """A list that holds the most steps that have been in flight at once."""
    queue, most = core_of(engine)._in_flight, [0]
    collect = queue.collect

    def counting():
        most[0] = max(most[0], len(queue))
        return collect()

    queue.collect = counting
    return most


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_next",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gemma3", "nemotron_h_moe", "rwkv7", "deepseek_v4", "qwen4_moe")
        ),
    ],
)
def test_load_and_tiers_change_no_bit(family_folder, family):
    folder = family_folder(family)
    expected = replies_alone(folder)
    with quiet_engine(folder, kv_cache_host_size="16MB", **THREE, **TIGHT) as engine:
        most = most_in_flight(engine)
        assert replies(engine, REQUESTS) == expected
        assert most == [3]
        engine.reset()
        assert replies(engine, REQUESTS) == expected
        assert engine.metrics()["restored_pages_sum"] > 0
    assert not ranks_of()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.slow] * (kind != "eagle3"))
        for kind in ("self", *KINDS)
    ],
)
def test_trees_of_drafts_in_flight_change_no_bit(deep, tmp_path, kind):
    draft = deep
    if kind != "self":
        draft = KINDS[kind](transformers.AutoModelForCausalLM.from_pretrained(deep)).save(tmp_path)
    options = {"additional_models": [draft], "spec_draft_length": 3, "spec_tree_width": 2}
    counts = []
    for stages in ({}, TWO):
        with quiet_engine(deep, **options, **stages, **TIGHT) as engine:
            assert replies(engine, REQUESTS) == replies_alone(deep)
            assert engine.metrics()["draft_tokens_sum"] > 0
            engine.reset()
            replies(engine, REQUESTS, 1)
            counts.append(engine.metrics()["accepted_draft_tokens_sum"])
    # A head that got the wrong hidden states would guess otherwise, and change no reply.
    assert counts[1] == pytest.approx(counts[0], rel=0.1)


def test_a_tree_behind_a_chunk_of_its_own_sequence_keeps_its_pages(deep, monkeypatch):
    """A sequence that was pre-empted catches up in chunks, and drafts with its last token."""
    request = {"prompt": list(range(5, 18)), "max_tokens": 24, "top_k": 3, "ignore_eos": True}
    requests = [request | {"seed": seed} for seed in range(4)]
    with quiet_engine(deep, speculative_mode="disable") as engine:
        expected = replies(engine, requests, 1)
    options = {"additional_models": [deep], "spec_draft_length": 2, "spec_tree_width": 3}
    with quiet_engine(deep, prefix_cache_mode="disable", **options, **TWO) as engine:
        scheduler = core_of(engine).scheduler
        plan = scheduler.plan

        def preempting(pace, may_preempt, *_):
            if not (may_preempt and scheduler.running):
                return plan(pace, may_preempt)
            scheduler._preempt(sequence := scheduler.running[-1])
            scheduler.groups[0].pool.keep_only_latest(0)
            return plan(lambda _: len(sequence.tokens) - 1, may_preempt)

        monkeypatch.setattr(scheduler, "plan", preempting)
        assert replies(engine, requests, 1) == expected
        assert engine.metrics()["accepted_draft_tokens_sum"] > 20


def test_a_drafter_without_memory_fails_only_its_step(tiny):
    with quiet_engine(tiny, spec_draft_length=2) as engine:
        (drafter,) = core_of(engine)._speculator.drafters
        drafter.observe = Mock(side_effect=StepError("No memory."))
        with pytest.raises(GenerationError, match="No memory"):
            engine.completions.create(**GREEDY)
        del drafter.observe
        assert engine.completions.create(**GREEDY).usage.completion_tokens


def test_a_leader_on_a_budget_leaves_layers_to_the_other_host(smol_folder, monkeypatch):
    monkeypatch.setenv("TOKENMILL_RANK_TOKEN", TOKEN)
    engine = {"tensor_parallel_address": LEADER, "max_total_sequence_length": 512, **TWO}
    entry = ModelEntry(model=str(smol_folder), engine=engine)
    assert (entry.preload, entry.idle_seconds) == (True, "never")
    with isolated(), join([]) as rank:
        try:
            prepared = prepare_model(entry.load_options(), MemoryQuota(250_000_000, 250_000_000))
        finally:
            rank.kill()
    assert 240e6 < prepared.total_bytes <= 250e6


def test_stages_of_shards_give_the_bits_of_shards(deep):
    shards = {"tensor_parallel_shards": 2}
    expected = replies_alone(deep, **shards)
    with quiet_engine(deep, kv_cache_host_size="8MB", **shards, **TWO, **TIGHT) as engine:
        assert len(ranks_of()) == 3
        assert replies(engine, REQUESTS) == expected
        engine.reset()
        assert replies(engine, REQUESTS) == expected


def test_adapters_and_images_reach_every_stage(family_folder, tmp_path):
    folder, answers = family_folder("llava"), []
    make_adapter(folder, tmp_path, "llava", target_modules=r".*language_model.*\.(v|down)_proj")
    for stages in ({}, TWO):
        config = EngineConfig(verbose=False, **stages)
        with Engine(folder, engine_config=config, lora={"tuned": tmp_path}) as engine:
            options = {"temperature": 0, "max_tokens": 4, "logprobs": True}
            create, messages = engine.chat.completions.create, about(noise(0), "this")
            answers.append(
                [create(messages=messages, model=m, **options).choices for m in (None, "tuned")]
            )
    assert answers[0] == answers[1]
    assert answers[0][0] != answers[0][1]


@pytest.mark.slow
def test_stages_in_torch(smol_folder):
    with quiet_engine(smol_folder, device="torch-cpu", **TWO) as engine:
        assert engine.completions.create(**GREEDY).choices[0].text.startswith(" Paris")


def test_aborts_in_flight_leak_no_page_and_a_dead_stage_fails_the_engine(deep):
    with quiet_engine(deep, **THREE) as engine:
        expected = engine.completions.create(**GREEDY).choices
        for _ in range(10):
            stream = engine.completions.create(prompt="a", n=4, ignore_eos=True, stream=True)
            next(stream)
            stream.close()
        assert engine.completions.create(**GREEDY).choices == expected
        wait_until(lambda: not core_of(engine).has_work)
        core_of(engine).scheduler.check()
        assert engine.metrics()["kv_cache_used_tokens"] == 0

        stream = engine.completions.create(prompt="a", n=32, ignore_eos=True, stream=True)
        ranks_of()[0].kill()
        with pytest.raises(EngineDeadError, match=r"Stage \d is lost"):
            list(stream)
        wait_until(lambda: not ranks_of(), 10)


def test_what_cannot_be_cut_is_refused(tiny, family_folder):
    with pytest.raises(ConfigError, match="can be cut into at most 3"):
        quiet_engine(tiny, pipeline_parallel_stages=4)
    with pytest.raises(ConfigError, match="Pipeline parallelism needs a decoder"):
        quiet_engine(family_folder("t5"), **TWO)
    with pytest.raises(ConfigError, match="not vulkan"):
        rank_main.join("127.0.0.1:1", TOKEN, device="vulkan")


@pytest.mark.slow
def test_the_flag(tiny):
    with running_server(tiny, "--pipeline-parallel", 2) as server:
        assert len(ranks_of(server.process.pid)) == 1
        assert server.http.post("/v1/completions", json=GREEDY).is_success


def test_stages_on_two_hosts_and_a_cut_wire(smol_folder, smol, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("TOKENMILL_RANK_TOKEN", TOKEN)
    request = GREEDY | {"logprobs": 5, "echo": True}
    options = {"threads": 1, "tensor_parallel_address": LEADER, "max_total_sequence_length": 512}
    with (
        isolated(),
        other_host() as there,
        join(there, TOKEN, "--memory", "140MB") as rank,
        quiet_engine(smol_folder, **options, **TWO) as engine,
        ThreadPoolExecutor() as pool,
    ):
        first, second = map(float, re.findall(r"parameters ([\d.]+) MB", caplog.text))
        assert second < 140 < first
        choices = engine.completions.create(**request).choices
        assert choices == smol.completions.create(**request).choices

        stream = engine.completions.create(prompt="a", ignore_eos=True, stream=True)
        next(stream)
        ip("link set far down", there)
        with pytest.raises(EngineDeadError, match="Stage 1 is lost"):
            pool.submit(list, stream).result(20)
        rank.wait(20)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--model", "differs from the leader in its model"), ("--memory", "Stage 1 needs")],
)
def test_a_stage_that_cannot_serve_is_named(tiny, checkpoint_of, monkeypatch, flag, message):
    monkeypatch.setenv("TOKENMILL_RANK_TOKEN", TOKEN)
    value = checkpoint_of("qwen2") if flag == "--model" else "1kB"
    with isolated(), join([], TOKEN, flag, value) as rank:
        with pytest.raises(ModelLoadError, match=message):
            quiet_engine(tiny, tensor_parallel_address=LEADER, **TWO)
        rank.kill()
