"""What goes where by default, on a card whose free memory the tests make up."""

import logging
import weakref
from functools import cache

import pytest
import torch

from tests.support.checkpoints import make_checkpoint, quiet_engine
from tests.support.devices import let_engines_open, open_device
from tests.support.random_weights import RandomWeights
from tests.support.servers import server_in_thread
from tokenmill import Engine, EngineConfig, ModelLoadError
from tokenmill.api.base_engine import start_engine
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.target import Target
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cli.ps import _row_of
from tokenmill.loading.load import prepare_model
from tokenmill.loading.sizing import MemoryQuota, size_engine, with_chunk_size
from tokenmill.loading.splitting import CardFit
from tokenmill.models.config import Overrides
from tokenmill.models.family import plan_model
from tokenmill.parallel.split import Split

GB = 10**9
SHAPES = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "Llama-70B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}
# A layer's weights at about 4.5 bits each, and for Llama its KV cache of 8,192 tokens.
LAYER_BYTES = {
    "Qwen3-30B-A3B": 128 * 3 * 2048 * 768 * 4.5 / 8,
    "Llama-70B": 8192 * (3 * 28672 + 2 * 8192 + 2 * 1024) * 4.5 / 8 + 8192 * 2 * 1024 * 2,
}
slow = pytest.mark.slow


class Card(TorchBackend):
    """Plain torch on the CPU. A tenth of the memory is taken while any model is loaded."""

    def __init__(self, free):
        super().__init__(Target(torch.device("cpu"), torch.float32, False, False), "cuda:0")
        self.free, self.has_own_memory, self.models = free, True, weakref.WeakSet()

    def available_memory(self):
        return self.free * 9 // 10 if self.models else self.free

    def _load(self, *arguments, **named):
        self.models.add(executor := super()._load(*arguments, **named))
        return executor


@cache
def shaped(name):
    plan = plan_model(SHAPES[name], name, Overrides())
    weights = RandomWeights(plan, lambda _: ["q4"])
    weights.parts = cache(weights.parts)
    return plan, weights


def fitted(name, card_bytes, host_bytes=64 * GB, quota=None, **options):
    (plan, weights), config = shaped(name), EngineConfig(**options)
    usable = int(0.85 * card_bytes)
    backend, chunk, fits = CardFit(
        config, Card(card_bytes), plan, weights, lambda own, _: own, usable
    ).choose()
    assert fits
    sizing = size_engine(
        with_chunk_size(config, plan, chunk),
        plan,
        card_bytes,
        lambda limits: backend.footprint(plan, weights, limits.capacity),
        (),
        quota,
        has_own_memory=True,
        available_on_host=host_bytes,
    )
    assert sizing.total_bytes <= usable
    return getattr(backend, "split", Split()), sizing


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Llama-70B", 24),
        *(pytest.param("Llama-70B", size, marks=slow) for size in (8, 12)),
        *(pytest.param("Qwen3-30B-A3B", size, marks=slow) for size in (8, 12)),
    ],
)
def test_a_card_is_filled_to_within_a_layer(name, gigabytes):
    split, sizing = fitted(name, gigabytes * GB, max_single_sequence_length=8192)
    assert 0.85 * gigabytes * GB - sizing.total_bytes < 1.1 * LAYER_BYTES[name]
    assert bool(split.cpu_layers) == (name == "Llama-70B") != bool(split.cpu_moe_layers)
    moved = (split.cpu_layers or split.cpu_moe_layers) * LAYER_BYTES[name]
    assert sizing.offloaded_bytes == pytest.approx(moved, rel=0.15)
    assert not sizing.paging_note


@slow
def test_a_model_that_fits_stays_whole_until_its_context_needs_the_room():
    split, sizing = fitted("Qwen3-30B-A3B", 24 * GB)
    assert split == Split()
    assert 4096 <= sizing.context_window < 40960
    assert "moves more of the model to the CPU" in sizing.window_note
    split, sizing = fitted("Qwen3-30B-A3B", 24 * GB, max_single_sequence_length=40960)
    assert 0 < split.cpu_moe_layers < 8
    assert sizing.context_window == 40960


@slow
def test_layers_follow_the_experts_off_a_very_small_card():
    split, _ = fitted("Qwen3-30B-A3B", 2 * GB)
    assert split.cpu_moe_layers == 48 > split.cpu_layers > 0


@slow
@pytest.mark.parametrize("host", [{"host_bytes": 8 * GB}, {"quota": MemoryQuota(7 * GB, 7 * GB)}])
def test_experts_that_the_host_cannot_hold_either_are_paged(host):
    _, sizing = fitted("Qwen3-30B-A3B", 8 * GB, **host)
    assert 6 * GB < sizing.offloaded_bytes < 7 * GB
    assert sizing.capacity.resident_experts > 5 * GB
    assert "experts are paged" in sizing.paging_note


def test_layers_that_the_host_cannot_hold_are_refused():
    with pytest.raises(
        ModelLoadError, match=r"CPU's part of the model needs .* 16\.0 GB available"
    ):
        fitted("Llama-70B", 8 * GB, host_bytes=16 * GB)


@pytest.fixture
def card(monkeypatch):
    card = Card(100 * GB)
    let_engines_open(monkeypatch, lambda name, *more: open_device(name) if name == "cpu" else card)
    monkeypatch.setattr("tokenmill.backends.select.best_device", lambda: "cuda")
    monkeypatch.setattr("tokenmill.backends.torch.backend._WORKING_BYTES", 0)
    monkeypatch.setattr("tokenmill.backends.torch.sampling.BYTES_A_LOGIT", 0)
    return card


def entry_of(folder, name="model"):
    engine = {"max_single_sequence_length": 64, "prefill_chunk_size": 8, "verbose": False}
    return ModelEntry(name=name, model=str(folder), device="cuda", engine=engine)


def just_enough(folder):
    return int(prepare_model(entry_of(folder).load_options()).sizing.total_bytes / 0.85) + 2


def test_experts_leave_a_full_card_and_are_paged_under_a_budget(family_folder, card, caplog):
    folder = family_folder("granitemoe")
    request = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 6, "ignore_eos": True}
    with quiet_engine(folder, device="cpu") as engine:
        expected = engine.completions.create(**request).choices[0].text
    card.free = just_enough(folder) - 1000
    options = {"max_single_sequence_length": 64, "prefill_chunk_size": 8}
    with caplog.at_level(logging.INFO), quiet_engine(folder, **options) as engine:
        assert engine.completions.create(**request).choices[0].text == expected
    assert "does not fit the GPU" in caplog.text
    assert "with the experts of 1 of 2 layers on cpu" in caplog.text
    assert "GPU: memory up to" in caplog.text
    assert "CPU: memory up to" in caplog.text

    options = entry_of(folder).load_options()
    options.config.cpu_moe = True
    most = prepare_model(options).total_bytes - 1000
    prepared = prepare_model(options, MemoryQuota(most, most))
    assert prepared.total_bytes <= most
    assert prepared.sizing.capacity.resident_experts
    with start_engine(Engine, prepared) as engine:
        assert engine.completions.create(**request).choices[0].text == expected


def test_without_room_for_one_layer_only_auto_takes_the_cpu(tiny, card, caplog):
    card.free = 1000
    with quiet_engine(tiny) as engine:
        assert engine.device.startswith("cpu")
    assert "too little free memory" in caplog.text
    with pytest.raises(ModelLoadError, match="The GPU's part of the model needs"):
        quiet_engine(tiny, device="cuda")


@slow
def test_a_server_unloads_an_idle_model_before_it_splits_another(tmp_path, card):
    folder = make_checkpoint(tmp_path, num_hidden_layers=4)
    card.free = just_enough(folder)
    with server_in_thread([entry_of(folder, name) for name in "ab"]) as server:

        def use(name):
            server.client.completions.create(model=name, prompt=[5], max_tokens=1)
            (loaded,) = server.http.get("/api/ps").json()["models"]
            return loaded

        for name in "ab":
            loaded = use(name)
            assert loaded["size"] == loaded["size_vram"] > 0
        card.free = card.free * 9 // 10
        loaded = use("a")
        assert loaded["size"] > loaded["size_vram"] > 0
        row = _row_of(server.http.get("/status").json()["models"][0], "")
        assert row["memory_bytes"] == loaded["size"]
        assert row["device"] == f"cuda:0, {1 - loaded['size_vram'] / loaded['size']:.0%} on cpu"
