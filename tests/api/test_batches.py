import asyncio
import itertools

import pytest

from tests.support.checkpoints import HELLO, quiet_engine
from tests.support.faults import wait_until
from tokenmill import AsyncEngine, BadRequestError, ContextLengthError, EngineConfig

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def test_an_input_that_is_too_long_or_malformed_fails_alone(engine):
    long = [5] * engine.max_input_sequence_length
    first, too_long, malformed, last = engine.completions.batch(["a", long, 7, "b"], **GREEDY)
    assert isinstance(too_long, ContextLengthError)
    assert str(too_long).startswith("Input 1 of the batch")
    assert isinstance(malformed, BadRequestError)
    assert malformed.param == "prompt"
    assert first.choices == engine.completions.create(prompt="a", **GREEDY).choices
    assert last.choices == engine.completions.create(prompt="b", **GREEDY).choices


def test_a_shared_option_that_is_wrong_fails_the_call_at_once(engine):
    with pytest.raises(BadRequestError, match="temperature"):
        engine.completions.as_completed(["a"], temperature=-1)
    with pytest.raises(BadRequestError, match="not one mapping"):
        engine.completions.batch({"prompt": "a"})


def test_an_input_has_options_of_its_own(engine):
    inputs = [
        HELLO,
        {"messages": HELLO, "max_completion_tokens": 9},
        {"messages": HELLO, "max_tokens": None, "extra_body": {"ignore_eos": True, "n": 2}},
        {"messages": HELLO, "stream": True},
    ]
    *replies, streamed = engine.chat.completions.batch(inputs, extra_body=GREEDY)
    assert [reply.usage.completion_tokens for reply in replies] == [4, 9, 8]
    assert "does not take stream" in str(streamed)


def test_results_come_as_they_finish_from_endless_inputs(engine):
    taken = itertools.count()
    short = ({"prompt": [5, 6], "max_tokens": 1} for _ in taken)
    inputs = itertools.chain([{"prompt": [5], "max_tokens": 200}], short)
    finished = engine.completions.as_completed(inputs, **GREEDY)
    index, reply = next(finished)
    assert (index, reply.usage.completion_tokens) == (1, 1)
    assert next(taken) <= 256
    finished.close()
    wait_until(lambda: engine._slot.get().loop.open_requests == 0)


def test_an_interrupt_keeps_the_finished_results(engine, caplog):
    class Interrupting(list):
        def __iter__(self):
            for index, prompt in enumerate(super().__iter__()):
                if index == 84:
                    wait_until(lambda: engine._slot.get().loop.open_requests == 0)
                if index == 85:
                    raise KeyboardInterrupt
                yield prompt

    prompts = [[5, 6 + index % 7] for index in range(200)]
    with pytest.raises(KeyboardInterrupt) as caught:
        engine.completions.batch(Interrupting(prompts), **GREEDY)
    results = caught.value.results
    expected = engine.completions.batch(prompts[:84], **GREEDY)
    assert [reply.choices for reply in results[:84]] == [reply.choices for reply in expected]
    assert results[85:] == [None] * 115
    assert "exception's `results`" in caplog.text


def test_embeddings_in_a_batch(family_folder):
    with quiet_engine(family_folder("bert")) as engine:
        whole, cut = engine.embeddings.batch(["a cat", {"input": "a dog", "dimensions": 4}])
        assert whole.data == engine.embeddings.create(input="a cat").data
        assert len(cut.data[0].embedding) == 4


def test_the_async_engine_gives_the_same(tiny, engine):
    prompts = [[5, 6 + index % 7] for index in range(300)]
    options = GREEDY | {"max_tokens": 1}

    async def run():
        async with AsyncEngine(tiny, engine_config=EngineConfig(verbose=False)) as other:
            finished = other.completions.as_completed([7, *prompts], **options)
            return {index: result async for index, result in finished}

    results = asyncio.run(run())
    assert isinstance(results.pop(0), BadRequestError)
    expected = engine.completions.batch(prompts, **options)
    assert [results[index].choices for index in sorted(results)] == [r.choices for r in expected]
