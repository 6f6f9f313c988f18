import asyncio
import subprocess
import sys
import weakref

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import HELLO, SMOL, WINDOW, quiet_engine
from tests.support.faults import core_of
from tokenmill import (
    AsyncMLCEngine,
    ConfigError,
    ContextLengthError,
    Engine,
    EngineClosedError,
    EngineConfig,
)

MLC_SCRIPT = f"""
import sys
from tokenmill import MLCEngine
model = "HF://{SMOL}"
engine = MLCEngine(model)
for response in engine.chat.completions.create(
        messages=[{{"role": "user", "content": "What is the meaning of life?"}}], model=model,
        stream=True, seed=0):
    for choice in response.choices:
        print(choice.delta.content, end="", flush=True)
engine.terminate()
assert not {{"torch", "transformers", "ray"}} & set(sys.modules)
"""
GREEDY = {"messages": HELLO, "temperature": 0, "max_tokens": 9}


def test_an_mlc_users_script(smol_folder):
    result = subprocess.run([sys.executable, "-c", MLC_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "life" in result.stdout.lower()
    for word in ("cpu", "thread", "batch size 4", "KV capacity", "chunk", "parameters", "buffers"):
        assert word in result.stderr
    assert len(result.stderr.splitlines()) == 3


def test_the_async_engine_answers_like_the_blocking_one(tiny, engine):
    expected = engine.chat.completions.create(**GREEDY).choices[0].message.content

    async def streamed(engine):
        stream = await engine.chat.completions.create(**GREEDY, stream=True)
        return "".join([chunk.choices[0].delta.content async for chunk in stream])

    async def scenario():
        async with quiet_engine(tiny, AsyncMLCEngine) as engine:
            texts = await asyncio.gather(*(streamed(engine) for _ in range(10)))
            replies = await engine.chat.completions.batch([HELLO], temperature=0, max_tokens=9)
            replies.append(await engine.chat.completions.create(**GREEDY))
            with pytest.raises(ContextLengthError):
                await engine.completions.create(prompt=[5] * WINDOW, stream=True)
            await engine.abort("unknown")
            assert (await engine.metrics())["finished_requests_sum"] == 12
        return texts + [reply.choices[0].message.content for reply in replies]

    assert asyncio.run(scenario()) == [expected] * 12


def test_the_reference_device_gives_the_same_text(tiny, engine):
    with quiet_engine(tiny, device="reference") as reference:
        reply = reference.chat.completions.create(**GREEDY)
    assert reply.choices == engine.chat.completions.create(**GREEDY).choices


def test_metrics_and_reset(engine):
    usage = engine.chat.completions.create(**GREEDY, ignore_eos=True).usage
    metrics = engine.metrics()
    assert metrics["last_finished_request"] == usage.extra
    assert (usage.extra["prefill_tokens"], usage.extra["decode_tokens"]) == (usage.prompt_tokens, 8)
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics.prometheus_text())
        for sample in family.samples
    }
    assert samples["decode_time_by_batch_size_count", "1"] == samples["decode_tokens_sum",] == 8

    engine.reset()
    assert engine.metrics()["completion_tokens_sum"] == 0
    assert engine.chat.completions.create(**GREEDY).usage.prompt_tokens_details.cached_tokens == 0


def test_unload_frees_the_model_and_reload_takes_new_settings(engine):
    before = engine.chat.completions.create(**GREEDY).choices
    executor = weakref.ref(core_of(engine)._executor)
    engine.unload()
    assert executor() is None
    with pytest.raises(EngineClosedError, match="reload"):
        engine.chat.completions.create(**GREEDY)
    engine.reload(EngineConfig(max_single_sequence_length=64, verbose=False))
    assert engine.max_input_sequence_length == 64
    assert engine.chat.completions.create(**GREEDY).choices == before


def test_tracing(tiny):
    with Engine(tiny, enable_tracing=True) as engine:
        reply = engine.completions.create(prompt="the dog", max_tokens=3, ignore_eos=True)
        names = [event["name"] for event in engine.trace(reply.id)]
    assert names == ["queue", "prefill", "decode", "decode"]


def test_a_prompt_beyond_a_small_pool_is_refused_at_once(tiny):
    with quiet_engine(tiny, max_total_sequence_length=50) as engine:
        with pytest.raises(ContextLengthError, match="50 tokens"):
            engine.completions.create(prompt=[5] * 60)
        assert engine.completions.create(prompt=[5] * 40, ignore_eos=True).usage.total_tokens == 50


def test_the_filled_in_config_survives_json(engine):
    config = engine.engine_config
    assert (config.mode, config.max_total_sequence_length) == ("local", WINDOW)
    assert EngineConfig.from_json(config.asjson()) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda"}, "cuda:0 is not available"),
        ({"mode": "fast"}, "mode should be"),
        ({"quantization": "q3"}, "quantization must be"),
        ({"threads": 0}, "threads should be"),
        ({"mode": "local", "engine_config": EngineConfig(mode="server")}, "engine_config.mode"),
        ({"engine_config": EngineConfig(model="other")}, "engine_config.model"),
        ({"engine_config": EngineConfig(kv_cache_page_size=32)}, "kv_cache_page_size"),
        ({"engine_config": EngineConfig(speculative_mode="eagle")}, "speculative_mode"),
        ({"engine_config": EngineConfig(max_num_sequence=0)}, "max_num_sequence"),
        ({"engine_config": EngineConfig(max_single_sequence_length=9999)}, "window is 1024"),
    ],
)
def test_bad_settings_are_refused(tiny, arguments, message):
    with pytest.raises(ConfigError, match=message):
        Engine(tiny, **arguments)


def test_a_setting_without_effect_is_reported(tiny, caplog):
    Engine(tiny, model_lib="model.so").terminate()
    assert "model_lib has no effect" in caplog.text


def test_refused_settings_leave_the_old_ones_in_force(engine):
    contradictory = EngineConfig(max_single_sequence_length=512, max_total_sequence_length=256)
    with pytest.raises(ConfigError, match="does not fit"):
        engine.reload(contradictory)
    assert engine.max_input_sequence_length == WINDOW
    assert engine.chat.completions.create(**GREEDY).choices
