"""The objects that an engine hands out have only the members that the docs promise."""

import asyncio

import pytest

from tests.support.checkpoints import HELLO, VOCABULARY, quiet_engine
from tokenmill import AsyncEngine, BadRequestError

CALLS = {"create", "batch", "as_completed"}


def members(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_what_an_engine_hands_out(engine):
    assert members(engine.tokenizer) == {"encode", "decode", "has"}
    assert members(engine.conv_template) == {"encode"}
    assert members(engine.chat) == {"completions"}
    assert members(engine.chat.completions) == members(engine.completions) == CALLS
    assert members(engine.embeddings) == CALLS
    metrics = engine.metrics()
    assert members(metrics) == {"metrics", "histograms", "prometheus_text"}
    assert members(metrics.histograms["request_time"]) == {"buckets", "counts", "seconds"}
    with engine.completions.create(prompt="a", stream=True) as stream:
        assert members(stream) == {"close", "prompt_tokens"}


def test_what_the_async_engine_hands_out(tiny, engine):
    async def stream_members(other):
        async with await other.completions.create(prompt="a", stream=True) as stream:
            return members(stream)

    with quiet_engine(tiny, AsyncEngine) as other:
        assert members(other) == members(engine)
        assert members(other.chat.completions) == members(other.completions) == CALLS
        assert asyncio.run(stream_members(other)) == {"aclose", "close", "prompt_tokens"}


def test_the_template_takes_the_messages_that_a_chat_takes(engine):
    reply = engine.chat.completions.create(messages=HELLO, max_tokens=2)
    history = [*HELLO, reply.choices[0].message, *HELLO]
    usage = engine.chat.completions.create(messages=history, max_tokens=0).usage
    assert len(engine.conv_template.encode(history)) == usage.prompt_tokens
    with pytest.raises(BadRequestError, match=r"messages\[0\].role"):
        engine.conv_template.encode([{"content": "a"}])


def test_the_tokenizer_names_what_it_cannot_take(engine):
    assert engine.tokenizer.decode([*engine.tokenizer.encode("dog"), VOCABULARY - 1]) == "dog"
    for token in (-1, VOCABULARY):
        with pytest.raises(BadRequestError, match=f"no token {token}"):
            engine.tokenizer.decode([token])
    with pytest.raises(BadRequestError, match="not bytes"):
        engine.tokenizer.encode(b"dog")


def test_the_settings_that_are_handed_out_are_a_copy(engine):
    engine.engine_config.additional_models.append("other")
    assert engine.engine_config.additional_models == []
