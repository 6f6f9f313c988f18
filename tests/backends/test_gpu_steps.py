"""Chained steps, block tables, the warm-up and the choices of a card, with CUDA's part emulated."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from triton.runtime.interpreter import InterpretedFunction

from tests.api.test_lora import make_adapter
from tests.conformance.test_replay import DECODERS, steps_of
from tests.invariance.test_speculation import TIGHT, replies, varied_requests
from tests.support.checkpoints import make_checkpoint, quiet_engine
from tests.support.devices import let_engines_open, open_device
from tests.support.executors import ArrayModel, roomy
from tests.support.families import FAMILIES
from tests.support.graphs import CountingRecorder, EmulatedGraphs, stubbed_kernels
from tests.support.heads import KINDS
from tokenmill import ConfigError, Engine, EngineConfig
from tokenmill.backends.torch import executor as torch_executor
from tokenmill.backends.torch import graphs
from tokenmill.backends.torch.backend import open_torch
from tokenmill.backends.torch.distributed import interface_of
from tokenmill.backends.torch.fusion import WIDEST_NORM
from tokenmill.backends.torch.padding import BlockTable
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.tracer import Tracer
from tokenmill.loading.checkpoints import open_model


@pytest.fixture(autouse=True)
def emulated_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda target: EmulatedGraphs())
    let_engines_open(monkeypatch)


@pytest.fixture
def chained(monkeypatch):
    """For each step on torch, whether it had chained rows."""
    chained, submit = [], torch_executor.TorchExecutor.submit

    def counting(executor, batch, sampling):
        chained.append(batch.token_sources is not None)
        return submit(executor, batch, sampling)

    monkeypatch.setattr(torch_executor.TorchExecutor, "submit", counting)
    return chained


@pytest.mark.parametrize(
    ("family", "drafts"),
    [("gemma3", "disable"), pytest.param("qwen3_next", "ngram", marks=pytest.mark.slow)],
)
def test_chained_steps_give_the_replies_of_single_ones(family_folder, chained, family, drafts):
    """Grammars, penalties and seeds take part, and stay in step with the chained tokens."""
    requests = [own | {"logprobs": None, "echo": False} for own in varied_requests(6)]
    with quiet_engine(family_folder(family), device="cpu") as engine:
        expected = replies(engine, requests, 1)
    with quiet_engine(
        family_folder(family), device="torch-graphs", speculative_mode=drafts, **TIGHT
    ) as engine:
        assert replies(engine, requests) == expected
    assert any(chained)


def test_lookup_that_finds_nothing_leaves_a_chained_row_its_recurrent_page(family_folder, chained):
    texts = []
    for device in ("cpu", "torch-graphs"):
        with quiet_engine(family_folder("qwen3_next"), device=device) as engine:
            options = {"max_tokens": 20, "ignore_eos": True, "frequency_penalty": 2, "seed": 0}
            texts.append(engine.completions.create(prompt="a b", **options).choices[0].text)
    assert texts[0] == texts[1]
    assert 0 < sum(chained) < len(chained) - 3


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
        backend = open_device("triton-graphs", is_invariant=quantization != "bf16")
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


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_the_launches_of_every_familys_kernels_can_be_captured(family_folder, monkeypatch, name):
    """The recorder fails on anything between the kernels that waits for the device."""
    recorder = CountingRecorder().around(EmulatedGraphs())
    monkeypatch.setattr(graphs, "recorder_for", lambda target: recorder)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *given, **named: None)
    model = open_model(str(family_folder(name)))
    capacity = Capacity(rows=40, out_rows=4, pages=(12,) * len(model.plan.state))
    with stubbed_kernels(lambda variant: None):
        executor = open_device("triton-graphs").load(model.plan, model.weights, capacity)
        for batch in steps_of(model.plan):
            executor.forward(batch)
    assert recorder.replays == recorder.graphs >= 2


@pytest.fixture
def warming(monkeypatch):
    def opener(device, threads, *_):
        backend = open_device(device, threads)
        if device == "torch-graphs":
            backend.warms_up = True
        return backend

    let_engines_open(monkeypatch, opener)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].kind != "CausalLM"])
def test_every_kind_of_program_can_be_warmed_up(family_folder, warming, name):
    options = {"max_num_sequence": 1, "prefill_chunk_size": 4}
    with mock.patch.object(graphs, "recorder_for", return_value=None):
        quiet_engine(family_folder(name), device="torch-graphs", **options).terminate()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["itself", *KINDS])
def test_drafting_models_are_warmed_up_and_replayed(tmp_path, warming, source):
    folder = draft = make_checkpoint(tmp_path / "target", num_hidden_layers=4)
    if source in KINDS:
        (tmp_path / "head").mkdir()
        target = transformers.AutoModelForCausalLM.from_pretrained(folder)
        draft = KINDS[source](target).save(tmp_path / "head")
    options = {"additional_models": [draft], "spec_draft_length": 2, "spec_tree_width": 2, **TIGHT}
    request = {"prompt": [*range(5, 25)], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    results = []
    for device in ("cpu", "torch-graphs"):
        with quiet_engine(folder, device=device, **options) as engine:
            text = engine.completions.create(**request).choices[0].text
            results.append((text, engine.metrics()["accepted_draft_tokens_sum"]))
    assert results[0] == results[1]


@pytest.fixture
def card(monkeypatch):
    """What torch would say of an H100, or with ROCm of an MI300X."""
    card = SimpleNamespace(name="H100", major=9, minor=0, total_memory=85e9, gcnArchName="gfx942")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    return card


def test_a_missing_c_compiler_is_named(card, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(ConfigError, match="needs a C compiler for Triton, and none is installed"):
        open_torch("cuda", 0, None)
    monkeypatch.setenv("CC", "gcc-99")
    with pytest.raises(ConfigError, match="CC names gcc-99, which is not a program"):
        open_torch("cuda", 0, None)


@pytest.mark.parametrize(
    ("architecture", "path"), [("gfx942:sramecc+:xnack-", "Triton"), ("gfx906", "plain torch")]
)
def test_rocm_takes_the_kernels_where_it_can(card, monkeypatch, architecture, path):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    card.gcnArchName = architecture
    assert path in open_torch("rocm", 0, None).description


@pytest.mark.parametrize(("memory", "tokens"), [(85e9, 8192), (25e9, 2048), (8e9, None)])
def test_a_larger_card_takes_larger_chunks(card, memory, tokens):
    card.total_memory = memory
    assert open_torch("cuda", 0, None).chunk_tokens == tokens


@pytest.mark.parametrize(
    ("option", "is_covered", "is_invariant"),
    [(None, True, True), (None, False, False), (True, True, True), (False, True, False)],
)
def test_a_card_is_invariant_where_the_model_allows(card, caplog, option, is_covered, is_invariant):
    plan, model = norm_of_width(16 if is_covered else WIDEST_NORM + 1)
    backend = open_torch("cuda", 0, None, option)
    backend._target, backend.warms_up = replace(backend._target, device=torch.device("cpu")), False
    assert backend.load(plan, model, roomy(plan))._target.is_invariant == is_invariant
    assert ("without batch_invariant, which does not cover Norm" in caplog.text) != is_covered


def test_invariance_that_is_asked_for_is_never_dropped(card):
    plan, _ = norm_of_width(WIDEST_NORM + 1)
    assert open_torch("cuda", 0, None, True).refusal(plan) == "Norm with batch_invariant"
    assert open_torch("cuda", 0, None).arithmetic != open_torch("cuda", 0, None, False).arithmetic


def norm_of_width(width):
    model = ArrayModel(Tracer())
    return model.plan(model.tracer.norm(model.input(np.ones((1, width))), width, 1e-5, True)), model


@pytest.mark.parametrize(("given", "tokens"), [(None, 700), (20, 20)])
def test_the_devices_chunk_is_the_default(tiny, monkeypatch, given, tokens):
    def opener(device, *_):
        backend = open_device(device)
        backend.chunk_tokens = 700
        return backend

    let_engines_open(monkeypatch, opener)
    with quiet_engine(tiny, device="torch-cpu", prefill_chunk_size=given) as engine:
        assert engine.engine_config.prefill_chunk_size == tokens


def test_nccl_gets_the_interface_of_the_ranks_address():
    assert interface_of("127.0.0.1") == interface_of("::ffff:127.0.0.1") in ("lo", "lo0")
    assert interface_of("192.0.2.1") is None
