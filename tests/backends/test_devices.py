"""Choosing a device, compiling for CUDA, and what keeps WebGPU from hanging."""

import gc
import json
import os
import re
import signal
import socket
import subprocess
import sys
import weakref
from importlib.metadata import metadata

import numpy as np
import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.commands import tokenmill
from tests.support.devices import open_device
from tests.support.executors import load_executor, logits_in_chunks
from tests.support.faults import core_of
from tokenmill import ConfigError, EngineDeadError, ModelLoadError
from tokenmill.backends import select
from tokenmill.backends.wgpu.gpu import SECONDS_A_SUBMISSION, Gpu
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.engine.encoder import encoder_input_batch, run_whole
from tokenmill.loading.checkpoints import open_model
from tokenmill.system import hardware, processes


@pytest.fixture
def with_an_nvidia_gpu(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    seen = hardware.detect_gpus(tmp_path)
    monkeypatch.setattr(hardware, "detect_gpus", lambda: seen)
    select.best_device.cache_clear()
    yield
    select.best_device.cache_clear()


def test_auto_takes_no_software_adapter_and_names_a_missing_extra(
    with_an_nvidia_gpu, monkeypatch, caplog
):
    monkeypatch.setitem(hardware.EXTRAS, "gpu", ("not_installed",))
    assert select.open_backend("auto", None).description.startswith("cpu")
    assert re.search(r"an NVIDIA GPU, which is not used.*tokenmill\[gpu\]", caplog.text)


def test_auto_says_when_a_model_must_stay_on_the_cpu(tiny, monkeypatch, caplog):
    monkeypatch.setattr(select, "best_device", lambda: "vulkan")
    with quiet_engine(tiny, kv_cache_dtype="q8") as engine:
        assert engine.device.startswith("cpu")
    assert "cannot run a q8 KV cache" in caplog.text


@pytest.mark.parametrize("device", ["cuda:63", "rocm:63", "vulkan:63", "metal:63", "tpu"])
def test_a_named_device_must_be_there(tiny, device):
    with pytest.raises(ConfigError, match="is not available"):
        quiet_engine(tiny, device=device)


def test_doctor():
    report = json.loads(tokenmill("doctor", "--json"))
    assert report["extras"]["webgpu"]
    assert set(report["extras"]) == set(metadata("tokenmill").get_all("Provides-Extra")) - {"dev"}
    assert report["devices"]["vulkan"]["description"].startswith("vulkan (")
    assert "portable" in tokenmill("doctor")


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_80", "sm_90", "gfx942"])
def test_every_triton_kernel_compiles_within_its_limits(tmp_path, card):
    command = [sys.executable, "-m", "tests.backends.compile_kernels", card]
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("largest", [5_000, 50_000])
def test_weights_are_split_to_fit_a_buffer(family_folder, monkeypatch, largest):
    """The smaller size cuts each expert too."""
    folder, tokens = family_folder("qwen2_moe"), [5, 200, 419]
    whole = load_executor(folder, "vulkan")
    monkeypatch.setattr("tokenmill.backends.wgpu.storage.LARGEST_PIECE", largest)
    split = load_executor(folder, "vulkan")
    assert len(split._buffers) > len(whole._buffers)
    np.testing.assert_array_equal(logits_in_chunks(split, tokens), logits_in_chunks(whole, tokens))


def test_an_encoder_pauses_for_a_short_input_across_the_process_boundary(family_folder):
    model = open_model(str(family_folder("bert")))
    backend = select.open_backend("vulkan", None)
    executor = backend.load(model.plan, model.weights, Capacity(1, 1, (), input_rows=64))
    long, short = (
        encoder_input_batch([EncoderInput("encoder", tokens, [0])])
        for tokens in (range(5, 45), [7, 8, 9])
    )
    expected = [run_whole(executor, "encoder", batch) for batch in (long, short)]
    results, pauses = [], 0

    def slices():
        results.append((yield from executor.encode("encoder", long, 0)))

    for _ in slices():
        restore = executor.interrupt("encoder", 3)
        np.testing.assert_array_equal(run_whole(executor, "encoder", short), expected[1])
        restore()
        pauses += 1
    assert pauses > 10
    np.testing.assert_array_equal(results, expected[:1])


def test_an_input_beyond_the_limit_of_a_buffer_is_refused(family_folder):
    model = open_model(str(family_folder("bert")))
    capacity = Capacity(1, 1, (), input_rows=2**28)
    with pytest.raises(ModelLoadError, match="Set a lower max_single_sequence_length"):
        open_device("vulkan").load(model.plan, model.weights, capacity)


def test_submissions_follow_the_measured_speed(tiny, monkeypatch):
    """The clock is simulated: the device is quick at first, and then twenty times slower."""

    def observe(gpu, work, seconds, real=Gpu.observe):
        durations.append(work / speed)
        real(gpu, work, durations[-1])

    monkeypatch.setattr(Gpu, "observe", observe)
    executor = load_executor(tiny, "vulkan")
    for speed in (1e9, 5e7):  # noqa: B007 - `observe` reads it
        durations = []
        logits_in_chunks(executor, list(range(40)))  # A slice that has begun keeps its size.
        durations.clear()
        logits_in_chunks(executor, list(range(200)))
        assert max(durations) <= 1.01 * SECONDS_A_SUBMISSION
    assert np.sum(durations) > 20 * SECONDS_A_SUBMISSION


def test_an_inferred_cache_stays_within_the_limit_of_a_buffer(tiny):
    with quiet_engine(tiny, device="vulkan", mode="server", max_num_sequence=20_000) as engine:
        assert 1024 < engine.engine_config.max_total_sequence_length < 12_000_000


def test_a_cache_beyond_the_limit_of_a_buffer_is_refused(tiny):
    with pytest.raises(ModelLoadError, match="Set max_total_sequence_length"):
        quiet_engine(tiny, device="vulkan", max_total_sequence_length=12_000_000)


# In the child, this loses the device just ahead of a submission, upon which wgpu aborts.
LOSING = """
import os, runpy
from wgpu.backends.wgpu_native import lib
from tokenmill.backends.wgpu.gpu import Gpu

def submit(gpu, *given, usual=Gpu._submit):
    if os.path.exists({signal!r}):
        real = gpu.device.queue.submit
        gpu.device.queue.submit = lambda commands: (
            lib.wgpuDeviceDestroy(gpu.device._internal), real(commands)
        )
    usual(gpu, *given)

Gpu._submit = submit
runpy.run_module("tokenmill.backends.wgpu.child_main", run_name="__main__")
"""


def test_a_lost_device_fails_every_caller_and_spares_the_process(tiny, tmp_path, monkeypatch):
    command = [sys.executable, "-c", LOSING.format(signal=str(tmp_path / "lose"))]
    monkeypatch.setattr(processes, "module_command", lambda module: command)
    with quiet_engine(tiny, device="vulkan") as engine:
        streams = [
            engine.completions.create(prompt="a", ignore_eos=True, stream=True) for _ in range(6)
        ]
        next(streams[0])
        (tmp_path / "lose").touch()
        for stream in streams:
            with pytest.raises(EngineDeadError, match="The GPU was lost"):
                list(stream)


def test_the_process_of_a_device_gives_the_cpus_text_and_ends_with_its_engine(tiny):
    texts = []
    for device in ("cpu", "vulkan"):
        with quiet_engine(tiny, device=device, kv_cache_host_size="8MB") as engine:
            for _ in range(2):
                reply = engine.completions.create(prompt=[*range(20)], temperature=0, max_tokens=4)
                texts.append(reply.choices[0].text)
                engine.reset()
            assert reply.usage.prompt_tokens_details.cached_tokens >= 16
            process = getattr(core_of(engine)._executor, "process", None)
    assert len(set(texts)) == 1
    assert process.poll() is not None


def test_an_executor_frees_its_memory_without_a_collection(tiny):
    gc.disable()
    try:
        model = weakref.ref(load_executor(tiny, "triton")._model)
        assert model() is None
    finally:
        gc.enable()


def test_the_process_of_a_hung_device_is_ended(tiny):
    socket.setdefaulttimeout(30)  # As a host program might.
    try:
        engine = quiet_engine(tiny, device="vulkan")
    finally:
        socket.setdefaulttimeout(None)
    with engine:
        executor = core_of(engine)._executor
        executor._stall_seconds = 0.2
        executor.process.send_signal(signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match="The GPU was silent"):
            engine.completions.create(prompt="a")
        assert executor.process.poll() is not None
