from dataclasses import replace

import pytest

from tokenmill import EngineConfig, ModelLoadError
from tokenmill.contracts.backend import Footprint
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import StateGroup
from tokenmill.loading.sizing import MemoryQuota, size_engine

GB = 10**9
FOOTPRINT = Footprint(weights=4 * GB, buffers=GB // 10, pages=(16 * 100_000,))
PLAN = ModelPlan({}, {}, (StateGroup("full"),), 32768, 1000)


def size(available, **config):
    config = EngineConfig(**{"mode": "local", "gpu_memory_utilization": 1} | config)
    return size_engine(config, PLAN, available, lambda capacity: FOOTPRINT, ("q8", "q4"))


@pytest.mark.parametrize(
    ("available", "config", "sequences", "capacity", "window"),
    [
        (900 * GB, {"mode": "local"}, 4, 32768, 32768),
        (5 * GB, {"mode": "local"}, 4, 8992, 8992),
        (900 * GB, {"mode": "interactive"}, 1, 32768, 32768),
        (900 * GB, {"mode": "server"}, 128, 128 * 32768, 32768),
        (5 * GB, {"mode": "server"}, 128, 8992, 8992),
        (10 * GB, {"mode": "server", "gpu_memory_utilization": 0.5}, 128, 8992, 8992),
        (900 * GB, {"max_single_sequence_length": 20000}, 4, 20000, 20000),
        (900 * GB, {"max_num_sequence": 9, "max_total_sequence_length": 70000}, 9, 70000, 32768),
    ],
)
def test_modes_infer_and_explicit_values_win(available, config, sequences, capacity, window):
    sizing = size(available, **config)
    assert sizing.limits.sequences == sequences
    assert sizing.config.max_total_sequence_length == capacity
    assert sizing.context_window == window


def test_a_smaller_window_is_announced():
    assert "context 8992 (of the model's 32768)" in size(5 * GB, mode="interactive").describe()


def test_a_model_that_cannot_fit_is_refused_with_figures_and_remedies():
    with pytest.raises(ModelLoadError, match=r"needs 4.1 GB.*only 3.0 GB.*quantization q8 or q4"):
        size(3 * GB)
    with pytest.raises(ModelLoadError, match=r"KV cache 2.0 GB for 20000.*max_total_sequence"):
        size(5 * GB, max_total_sequence_length=20000)


MIXTURE = replace(FOOTPRINT, weights=20 * GB, experts=18 * GB, fewest_experts=GB)


def size_mixture(available, quota=None, footprint=MIXTURE):
    return size_engine(EngineConfig(), PLAN, available, lambda _: footprint, (), quota)


@pytest.mark.parametrize("quota", [None, MemoryQuota(10 * GB, 5 * GB)])
def test_a_mixture_that_does_not_fit_keeps_the_experts_that_leave_an_ordinary_window(quota):
    sizing = size_mixture(10 * GB, quota)
    assert sizing.context_window == 8192
    assert sizing.total_bytes == pytest.approx(10 * GB if quota else 8.5 * GB, rel=0.02)
    assert sizing.total_bytes < 10 * GB
    assert sizing.capacity.resident_experts == sizing.footprint.weights - 2 * GB
    assert sizing.footprint.all_weights == 20 * GB
    assert "of 18.0 GB stay in memory" in sizing.paging_note


def test_a_mixture_that_fits_or_is_in_memory_already_is_not_paged():
    assert size_mixture(26 * GB).capacity.resident_experts is None
    assert not size_mixture(6 * GB, footprint=replace(MIXTURE, shared=20 * GB)).paging_note


def test_a_mixture_needs_room_for_the_experts_of_one_layer():
    with pytest.raises(ModelLoadError, match="parameters 3.0 GB with most experts left on disk"):
        size_mixture(3 * GB)
