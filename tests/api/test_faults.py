"""Whatever goes wrong, no caller waits for ever and no request harms another."""

import asyncio
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.checkpoints import edit_tensors, quiet_engine
from tests.support.faults import Gate, core_of, wait_until
from tokenmill import (
    AsyncEngine,
    BadRequestError,
    EngineClosedError,
    EngineDeadError,
    GenerationError,
)
from tokenmill.text.stop_strings import StopStrings

LONG = {"prompt": "Hello", "max_tokens": 900, "ignore_eos": True, "logprobs": 0}
SHORT = {"max_tokens": 5, "temperature": 0, "logprobs": 1}


def assert_ends_early_and_frees_all(engine):
    wait_until(lambda: engine.metrics()["finished_requests_sum"] == 1)
    assert engine.metrics()["completion_tokens_sum"] <= 2
    assert engine.metrics()["kv_cache_used_tokens"] == 0


@pytest.mark.parametrize("quantization", [None, "q4"])
def test_a_nan_fails_its_own_request_only(tiny_copy, quantization):
    # The token's keys and values overflow the cache's half floats; all weights are finite.
    def plant(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:, :32] = 0
        embedding[9] = torch.eye(72)[0]
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e5

    edit_tensors(tiny_copy, plant)
    sound = [[5, 6, 7], [5, 6, 8, 10]]
    options = SHORT | {"logit_bias": {9: -100}}
    with quiet_engine(tiny_copy, quantization=quantization, kv_cache_dtype="f16") as engine:
        alone = [reply.choices for reply in engine.completions.batch(sound, **options)]
        engine.reset()
        bad, *others = engine.completions.batch([[5, 6, 9, 7], *sound], **options)
        assert isinstance(bad, GenerationError)
        assert [reply.choices for reply in others] == alone
        with pytest.raises(GenerationError, match="NaN"):
            list(engine.completions.create(prompt=[9], n=6, stream=True))
        # Its pages are used again, with the NaNs still in their later slots.
        assert engine.completions.create(prompt=sound[1], **options).choices == alone[1]
        assert engine.metrics()["kv_cache_used_tokens"] == 0


def test_an_exception_in_one_requests_text_spares_the_rest(engine, monkeypatch):
    real_add = StopStrings.add
    monkeypatch.setattr(
        StopStrings, "add", lambda s, text: 1 / 0 if s._stops else real_add(s, text)
    )
    gate = Gate(engine)
    doomed = engine.completions.create(**LONG, stop="x", stream=True)
    spared = engine.completions.create(**LONG, stream=True)
    gate.open()
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        list(doomed)
    assert list(spared)[-1].choices[0].finish_reason == "length"


def test_a_dead_loop_gives_every_caller_the_cause_and_can_be_reloaded(engine):
    gate, loop = Gate(engine), engine._slot.get().loop
    with ThreadPoolExecutor(9) as pool:
        callers = [pool.submit(engine.completions.create, **LONG) for _ in range(9)]
        wait_until(lambda: loop.open_requests == 9)
        gate.fail(cause := MemoryError("out of memory"))
        errors = [caller.exception(timeout=30) for caller in callers]
    assert all(isinstance(e, EngineDeadError) and e.__cause__ is cause for e in errors)
    with pytest.raises(EngineDeadError, match="not enough memory"):
        engine.completions.create(**LONG)
    engine.reload()
    assert engine.completions.create(prompt="Hello", **SHORT).choices


def test_a_stalled_loop_is_noticed(tiny, monkeypatch):
    monkeypatch.setenv("TOKENMILL_STALL_SECONDS", "0.3")
    with quiet_engine(tiny) as engine:
        gate = Gate(engine)
        with pytest.raises(EngineDeadError, match="not finished a step"):
            engine.completions.create(**LONG)
    gate.open()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("stream = engine.completions.create(prompt='a', n=64, stream=True); next(stream)", 0),
        ("engine._slot.get().loop.core.step = None; engine.completions.create(prompt='a')", 1),
        (
            "if os.fork() == 0: engine.completions.create(prompt='a')\n"
            "sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))",
            1,
        ),
    ],
    ids=["mid-stream", "dead loop", "forked"],
)
def test_the_process_exits_without_terminate(tiny, ending, status):
    script = f"import os, sys, tokenmill\nengine = tokenmill.Engine({str(tiny)!r})\n{ending}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert result.returncode == status
    assert (b"EngineDeadError" in result.stderr) == bool(status)


FORKED = """
import asyncio, os, signal, sys, tokenmill
options = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": True}
engine, other = tokenmill.Engine(sys.argv[1]), tokenmill.AsyncEngine(sys.argv[1])
stream = engine.completions.create(**options, request_id="mine")
loop = asyncio.new_event_loop()
async_stream = loop.run_until_complete(other.completions.create(**options))

async def read():
    return [chunk async for chunk in async_stream]

if os.fork() == 0:
    signal.alarm(30)
    for use in (lambda: list(stream), lambda: asyncio.run(read()), lambda: engine.abort("mine")):
        try:
            use()
        except tokenmill.EngineDeadError:
            print("refused", flush=True)
    os._exit(0)
os.wait()
print(list(stream)[-1].choices[0].finish_reason)
"""


def test_a_stream_fails_in_a_forked_child_and_goes_on_in_the_parent(tiny):
    result = subprocess.run([sys.executable, "-c", FORKED, tiny], capture_output=True, text=True)
    assert result.stdout.split() == ["refused"] * 3 + ["length"], result.stderr


@pytest.mark.parametrize("way", ["abort", "close", "drop"])
def test_a_request_that_is_given_up_ends_within_a_step(engine, way):
    gate = Gate(engine)
    stream = engine.completions.create(**LONG, stream=True, request_id="mine")
    gate.allow(1)
    next(stream)
    with pytest.raises(BadRequestError, match="still running"):
        engine.completions.create(**LONG, request_id="mine")
    if way == "abort":
        engine.abort("mine")
        gate.open()
        assert list(stream)[-1].choices[0].finish_reason == "abort"
    elif way == "close":
        stream.close()
    else:
        del stream
    gate.open()
    assert_ends_early_and_frees_all(engine)


def test_a_refused_duplicate_leaves_the_first_request_running(engine):
    gate = Gate(engine)
    stream = engine.completions.create(**LONG, stream=True, request_id="mine")
    with pytest.raises(BadRequestError):
        engine.completions.create(**LONG, request_id="mine")
    gate.open()
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_a_cancelled_coroutine_aborts_its_request(tiny):
    async def scenario(engine):
        gate, core = Gate(engine), core_of(engine)
        task = asyncio.create_task(engine.completions.create(**LONG))
        await asyncio.to_thread(wait_until, lambda: core.has_work)
        task.cancel()
        await asyncio.wait([task])
        gate.open()
        await asyncio.to_thread(wait_until, lambda: core.counters.finished_requests)
        return (await engine.metrics())["completion_tokens_sum"]

    with quiet_engine(tiny, AsyncEngine) as engine:
        assert asyncio.run(scenario(engine)) <= 1


def test_terminate_ends_running_requests(engine):
    gate = Gate(engine)
    stream = engine.completions.create(**LONG, stream=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.terminate)
        with pytest.raises(EngineClosedError):
            list(stream)
        gate.open()
    engine.terminate()
    with pytest.raises(ValueError, match="terminated"):
        engine.completions.create(**LONG)
    with pytest.raises(EngineClosedError):
        engine.reload()


def test_a_forgotten_engine_is_freed_once_its_streams_are(tiny):
    engine = quiet_engine(tiny)
    executor = weakref.ref(core_of(engine)._executor)
    stream = engine.completions.create(**LONG, stream=True)
    del engine
    gc.collect()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    del stream
    wait_until(lambda: executor() is None)
