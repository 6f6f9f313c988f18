"""The window is the model's own as far as memory allows, and a smaller one names its cause."""

from dataclasses import replace

import pytest

from tests.support.checkpoints import quiet_engine
from tokenmill import ContextLengthError, EngineConfig, GenerationError
from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.backend import Footprint
from tokenmill.frontend.prepared import prepare
from tokenmill.frontend.request import Completions, Request
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import StateGroup
from tokenmill.loading.checkpoints import open_model
from tokenmill.loading.load import describe, resolve
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import MemoryQuota, host_overhead, size_engine
from tokenmill.server.registry import budget

GB = 10**9
PLAN = ModelPlan({}, {}, (StateGroup("full"),), 131072, 1000)


def size(weights, available=900 * GB, quota=None, leaves_room=False, **options):
    footprint = Footprint(weights, GB // 10, (16 * 100_000,))
    config = EngineConfig(mode="local", **options)
    given = {"quota": quota, "leaves_room": leaves_room, "smaller_cache": "q8"}
    return size_engine(config, PLAN, available, lambda limits: footprint, **given)


@pytest.fixture
def sized_together(tmp_path, monkeypatch):
    """Sizes models with files of the given lengths under a budget of 16 GB."""
    monkeypatch.setattr(budget.host, "available_memory", lambda: 900 * GB)

    def run(*lengths):
        entries = []
        for number, length in enumerate(lengths):
            with (path := tmp_path / f"{number}.gguf").open("wb") as file:
                file.truncate(length)
            entries.append(ModelEntry(model=str(path), name=str(number)))
        shared = budget.Budget(16 * GB + budget.resident_bytes())
        quotas = [shared.quota(one, [e for e in entries if e is not one]) for one in entries]
        return [size(length, quota=quota) for length, quota in zip(lengths, quotas, strict=True)]

    return run


@pytest.mark.parametrize("lengths", [(GB, 9 * GB), (2 * GB, 2 * GB), (GB, GB, GB, GB, GB, GB)])
def test_models_that_fit_together_still_do_with_longer_windows(sized_together, lengths):
    sizings = sized_together(*lengths)
    held = sum(one.total_bytes + host_overhead(one.config, PLAN) for one in sizings)
    assert 15 * GB < held <= 16 * GB
    assert max(one.context_window for one in sizings) > 12000
    assert all("--memory-budget" in one.window_note for one in sizings)


def test_a_small_neighbour_or_one_that_never_fits_leaves_the_room(sized_together):
    assert sized_together(7 * GB, GB // 10)[0].context_window > 65536
    assert sized_together(9 * GB, 9 * GB)[0].context_window > 65536


def test_a_lone_model_leaves_room_for_those_that_may_be_added():
    quota = MemoryQuota(16 * GB, 16 * GB)
    first = size(6 * GB, quota=quota, leaves_room=True)
    assert first.context_window > 32768
    assert first.total_bytes < 12 * GB < 15 * GB < size(6 * GB, quota=quota).total_bytes
    assert size(15 * GB, quota=quota, leaves_room=True).context_window >= 8192


@pytest.mark.parametrize(
    ("options", "is_guarded"),
    [
        ({}, True),
        ({"max_single_sequence_length": 65536}, True),
        ({"quota": MemoryQuota(16 * GB, 16 * GB, is_set_aside=False)}, True),
        ({"quota": MemoryQuota(16 * GB, 16 * GB)}, False),
        ({"max_total_sequence_length": 65536}, False),
        ({"gpu_memory_utilization": 0.5}, False),
    ],
)
def test_only_memory_that_nobody_has_set_aside_is_watched(options, is_guarded):
    assert (size(GB, **options).limits.shared_memory is not None) == is_guarded


def test_a_request_that_outgrows_the_machines_memory_fails_alone(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.loading.sizing._ORDINARY_WINDOW", 256)
    with quiet_engine(tiny, prefill_chunk_size=16) as engine:
        with monkeypatch.context() as crowded:
            crowded.setattr(budget.host, "available_memory", lambda: 1000)
            with pytest.raises(GenerationError, match="no memory left .* after 256 tokens"):
                engine.completions.create(prompt=[5] * 300)
            assert engine.completions.create(prompt=[6] * 20, max_tokens=3).choices
        assert engine.completions.create(prompt=[5] * 300, max_tokens=3).choices


def test_an_encoders_window_shrinks_until_its_buffers_fit():
    plan = replace(PLAN, state=(), task="embed")

    def window(available):
        def measure(limits):
            return Footprint(GB, 100_000 * limits.input_rows, ())

        config = EngineConfig(mode="local", gpu_memory_utilization=1)
        return size_engine(config, plan, available, measure).context_window

    assert [window(gigabytes * GB) for gigabytes in (2, 5, 20)] == [8192, 32768, 131072]


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"max_single_sequence_length": 99}, "--max-single-sequence-length"),
        ({"max_total_sequence_length": 99}, "--max-total-sequence-length"),
        ({"available": 6 * GB}, "--kv-cache-dtype"),
    ],
)
def test_the_start_up_message_names_the_flag(options, flag):
    assert flag in size(4 * GB, **options).describe()
    assert "--" not in size(4 * GB).describe()


def test_the_error_blames_whoever_set_the_limit(tiny, engine):
    own = engine.max_input_sequence_length
    with pytest.raises(ContextLengthError, match=r"shorten it\.$"):
        engine.completions.create(prompt=[5] * own)
    ours = f"64 tokens is tokenmill's, and the model itself takes {own}: --max-single-seq"
    with quiet_engine(tiny, max_single_sequence_length=64) as narrow:  # noqa: SIM117
        with pytest.raises(ContextLengthError, match=ours):
            narrow.completions.create(prompt=[5] * 64)


def test_long_rope_names_the_flag_that_unlocks_it(family_folder):
    with quiet_engine(family_folder("phi3 longrope")) as engine:  # noqa: SIM117
        with pytest.raises(ContextLengthError, match="128 tokens.*single-sequence-length 256"):
            engine.completions.create(prompt=[5] * 128)


def test_a_request_may_narrow_its_window(engine):
    def most_tokens(window):
        request = Request(Completions([[5] * 10]), context_window=window)
        return prepare(engine._slot.get(), request).engine_request.sampling.max_tokens

    assert (most_tokens(16), most_tokens(10**9)) == (6, None)
    with pytest.raises(ContextLengthError, match="context_window sets that limit"):
        most_tokens(10)


def test_only_a_quantization_that_would_save_memory_is_suggested(tiny):
    def note(model, quantization=None):
        smaller = open_model(str(model), quantization).weights.smaller_quantizations()
        footprint = Footprint(4 * GB, GB // 10, (16 * 100_000,))
        return size_engine(
            EngineConfig(), PLAN, 6 * GB, lambda _: footprint, smaller, smaller_cache="q8"
        ).window_note

    assert "--quantization q8" in note(tiny)
    assert "--quantization q4" in note(tiny, "q8")
    for quantization in ("q4", "q4f16_1"):
        assert note(tiny, quantization).endswith("Try --kv-cache-dtype q8.")


@pytest.mark.parametrize(
    ("device", "layers", "in_use", "suggested"),
    [
        ("cpu", None, "f16", "q8"),
        ("cpu", None, "q8", "q4"),
        ("cpu", None, "q4", None),
        ("torch-cpu", None, "q8", None),
        ("torch-cpu", 1, "q8", None),
        ("vulkan", None, "f16", None),
    ],
)
def test_only_a_kv_cache_that_the_device_takes_is_suggested(
    tiny, device, layers, in_use, suggested
):
    config = EngineConfig(model=str(tiny), kv_cache_dtype=in_use, gpu_layers=layers)
    options = LoadOptions(config=config, device=device)
    assert describe(options, resolve(options)).smaller_cache == suggested
