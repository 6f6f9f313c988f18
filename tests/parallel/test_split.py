"""Models that are split between a GPU and the CPU. Plain torch and software Vulkan stand in."""

import json
import logging

import numpy as np
import pytest
import transformers

from tests.api.test_lora import make_adapter
from tests.conformance.test_models import tolerance
from tests.conformance.test_replay import DECODERS, KERNELS, PLAIN, recorder, steps_of  # noqa: F401
from tests.support.checkpoints import make_checkpoint, quiet_engine
from tests.support.devices import REAL, open_device
from tests.support.executors import logits_in_chunks, relative_error
from tests.support.faults import core_of
from tests.support.heads import KINDS
from tests.support.images import about, noise
from tokenmill import ConfigError
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.contracts.backend import Capacity, HostExpertsBackend
from tokenmill.loading.checkpoints import open_model
from tokenmill.parallel.split import Split, Splitter
from tokenmill.parallel.split_backend import SplitBackend

SCORED = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 6}
PROMPT = list(range(5, 45))
CLOSE = {"abs": 0.2 if REAL else 2e-3}
WAYS = [{"gpu_layers": 1}, {"cpu_moe_layers": 1}, {"gpu_layers": 1, "cpu_moe": True}]


def capacity_of(plan):
    return Capacity(rows=40, out_rows=4, pages=(12,) * len(plan.state))


def logits_of(backend, model):
    executor = backend.load(model.plan, model.weights, capacity_of(model.plan))
    return np.vstack([executor.forward(batch).copy() for batch in steps_of(model.plan)])


def check_splits(folder, device, every=True):
    model, gpu = open_model(str(folder)), open_device(device)
    splitter, expected = Splitter(model.plan), logits_of(open_device("reference"), model)
    config = model.checkpoint.config.get("text_config", model.checkpoint.config)
    assert splitter.layers == config.get("num_hidden_layers", splitter.layers) > 1
    splits = splitter.candidates(moves_experts=isinstance(gpu, HostExpertsBackend))
    whole = gpu.footprint(model.plan, model.weights, capacity_of(model.plan)).weights
    for split in splits if every else splits[:: max(1, len(splits) // 2)]:
        backend = SplitBackend(gpu, CpuBackend(1), splitter, split)
        assert backend.gpu_footprint(model.weights, capacity_of(model.plan)).weights < whole
        assert relative_error(logits_of(backend, model), expected) < tolerance(device), split
    return splits


@pytest.mark.parametrize(
    ("name", "device"), [("granitemoe", PLAIN), ("qwen3_next", "torch-cpu"), ("llama", "vulkan")]
)
def test_each_split_gives_the_references_logits(family_folder, name, device):
    assert check_splits(family_folder(name), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_every_family_can_be_split(family_folder, name):
    splits = check_splits(family_folder(name), PLAIN, every=False)
    config = json.loads((family_folder(name) / "config.json").read_text())
    text = config.get("text_config", config)
    # Their last layers read the first one's cache or values.
    is_inseparable = text.get("num_kv_shared_layers") or text["model_type"] == "rwkv7"
    assert is_inseparable or splits[-1].cpu_layers


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granitemoe", "qwen3_next", "gemma3"])
def test_webgpu_runs_the_last_layers(family_folder, name):
    assert check_splits(family_folder(name), "vulkan", every=False)


@pytest.mark.slow
def test_kernels_are_replayed_between_the_layers_of_cpu_experts(family_folder, recorder):  # noqa: F811
    model = open_model(str(family_folder("granitemoe")))
    splitter, capacity = Splitter(model.plan), Capacity(rows=4, out_rows=1, pages=(64,))
    split = Split(cpu_moe_layers=splitter.layers)
    results = []
    for backend in (
        CpuBackend(1),
        SplitBackend(open_device(KERNELS), CpuBackend(1), splitter, split),
    ):
        executor = backend.load(model.plan, model.weights, capacity)
        results.append(logits_in_chunks(executor, [5, 6], cuts=[1]))
    assert relative_error(*results) < tolerance(KERNELS)
    assert recorder.replays == recorder.graphs == splitter.layers + 1


def scores(engine, **options):
    reply = engine.completions.create(prompt=PROMPT, **SCORED, **options)
    return reply.choices[0].logprobs.token_logprobs


@pytest.mark.parametrize("way", WAYS)
def test_pages_come_back_from_a_tier_to_both_devices(family_folder, way):
    folder = family_folder("granitemoe")
    with quiet_engine(folder, device="cpu") as engine:
        expected = scores(engine)
    options = {"kv_cache_host_size": "16MB", "max_total_sequence_length": 64}
    with quiet_engine(folder, device=PLAIN, threads=1, **options, **way) as engine:
        assert " on cpu " in engine.device
        assert scores(engine) == pytest.approx(expected, **CLOSE)
        engine.completions.create(prompt=list(range(100, 155)), **SCORED)
        assert scores(engine) == pytest.approx(expected, **CLOSE)
        assert engine.metrics()["restored_pages_sum"] > 0


def test_pages_of_one_split_are_not_given_to_another(family_folder, tmp_path):
    restored = []
    for way in (WAYS[0], WAYS[1], WAYS[0]):
        folder = family_folder("granitemoe")
        with quiet_engine(folder, device="torch-cpu", kv_cache_dir=tmp_path, **way) as engine:
            scores(engine)
            restored.append(engine.metrics()["restored_pages_sum"])
    assert restored == [0, 0, 2]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.mark.parametrize("gpu_layers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_head_reads_hidden_states_of_both_devices(deep, tmp_path, gpu_layers):
    draft = KINDS["eagle3"](transformers.AutoModelForCausalLM.from_pretrained(deep)).save(tmp_path)
    options = {"additional_models": [draft], "spec_draft_length": 3, "spec_tree_width": 2}
    results = []
    for own in ({"device": "cpu"}, {"device": "torch-cpu", "gpu_layers": gpu_layers}):
        with quiet_engine(deep, speculative_mode="eagle", **options, **own) as engine:
            drafter = core_of(engine)._speculator.drafters[-1]
            seen, tapped = [], drafter._target.tapped
            drafter._target.tapped = lambda batch, to=seen, of=tapped: (
                to.append(of(batch)) or to[-1]
            )
            results.append((scores(engine), seen[0]))
    assert results[1][0] == pytest.approx(results[0][0], **CLOSE)
    assert relative_error(results[1][1], results[0][1]) < 1e-3


def test_an_adapter_changes_the_layers_of_both_devices(deep, tmp_path):
    make_adapter(deep, tmp_path)
    results = []
    for own in ({"device": "cpu"}, {"device": PLAIN, "gpu_layers": 2}):
        with quiet_engine(deep, lora={"tuned": tmp_path}, **own) as engine:
            results.append(scores(engine, model="tuned"))
            assert scores(engine) != pytest.approx(results[-1], abs=2e-3)
    assert results[1] == pytest.approx(results[0], **CLOSE)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("qwen3_vl", PLAIN),
        *(
            pytest.param(name, device, marks=pytest.mark.slow)
            for name in ("llava", "gemma3 vision", "gemma4 vision unified")
            for device in (PLAIN, "vulkan")
        ),
    ],
)
def test_a_picture_reaches_the_layers_of_both_devices(family_folder, name, device):
    results = []
    splitter = Splitter(open_model(str(family_folder(name))).plan)
    gpu_layers = splitter.layers - splitter.candidates(moves_experts=False)[0].cpu_layers
    for own in ({"device": "cpu"}, {"device": device, "gpu_layers": gpu_layers}):
        with quiet_engine(family_folder(name), **own) as engine:
            options = {"max_tokens": 4, "temperature": 0, "logprobs": True}
            reply = engine.chat.completions.create(messages=about(noise(0), "a"), **options)
            results.append([token.logprob for token in reply.choices[0].logprobs.content])
    assert results[1] == pytest.approx(results[0], **CLOSE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_layers": 1, "tensor_parallel_shards": 2}, "gpu_layers needs one process"),
        ({"cpu_moe": True, "cpu_moe_layers": 1}, "cpu_moe moves all experts"),
        ({"gpu_layers": -2}, "gpu_layers"),
        ({"cpu_moe": True, "device": "reference"}, "cpu_moe needs cuda.*give gpu_layers"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(family_folder, options, message):
    with pytest.raises(ConfigError, match=message):
        quiet_engine(family_folder("granitemoe"), **options)


@pytest.mark.parametrize(
    ("options", "device", "warning"),
    [
        ({"device": "torch-cpu", "gpu_layers": 0}, "cpu", ""),
        ({"device": "torch-cpu", "gpu_layers": 99}, "torch-cpu", ""),
        ({"device": "torch-cpu", "gpu_layers": -1}, "torch-cpu", ""),
        ({"device": "torch-cpu", "cpu_moe": True}, "torch-cpu", "this model has none"),
        ({"device": "cpu", "gpu_layers": 1}, "cpu", "gpu_layers has no effect"),
    ],
)
def test_options_that_leave_the_model_on_one_device(tiny, caplog, options, device, warning):
    with caplog.at_level(logging.WARNING), quiet_engine(tiny, **options) as engine:
        assert engine.device.startswith(device)
        assert "with" not in engine.device
    assert warning in caplog.text if warning else not caplog.text
