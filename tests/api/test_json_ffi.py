import json
import queue
import threading

import pytest

from tests.support.checkpoints import HELLO
from tokenmill import BadRequestError, EngineConfig, JSONFFIEngine

REQUEST = {"messages": HELLO, "temperature": 0, "max_tokens": 6}


@pytest.fixture
def embedded(tiny):
    arrays = queue.SimpleQueue()

    def reply():
        chunks = []
        while not chunks or chunks[-1]["usage"] is None:
            chunks += json.loads(arrays.get(timeout=30))
        return chunks

    with JSONFFIEngine() as engine:
        engine.init_background_engine(1, 0, arrays.put)
        loop = threading.Thread(target=engine.run_background_loop)
        loop.start()
        engine.reload(EngineConfig(model=str(tiny), verbose=False).asjson())
        yield engine, reply
    loop.join()


def test_strings_give_what_objects_do(embedded):
    engine, reply = embedded
    assert engine.chat_completion(json.dumps(REQUEST), "one")
    *chunks, last = reply()
    expected = [
        chunk.choices[0].delta.content for chunk in engine.chat.completions.create(**REQUEST)
    ]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "".join(expected)
    assert (last["id"], last["usage"]["completion_tokens"]) == ("one", 6)
    assert engine.metrics()["finished_requests_sum"] == 2
    with pytest.raises(BadRequestError, match="only streams"):
        engine.chat.completions.create(**REQUEST, stream=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("[]", "object"), (json.dumps(REQUEST | {"top_p": 2}), "top_p")],
)
def test_a_bad_request_ends_with_its_cause_and_no_usage(embedded, text, cause):
    engine, reply = embedded
    assert not engine.chat_completion(text, "bad")
    failure, last = reply()
    assert failure["choices"][0]["finish_reason"] == "error"
    assert failure["choices"][0]["delta"]["content"] == engine.get_last_error()
    assert cause in engine.get_last_error()
    assert last["usage"]["total_tokens"] == 0


@pytest.mark.parametrize(("ending", "reason"), [("abort", "abort"), ("unload", "error")])
def test_a_request_that_is_ended_still_gets_its_usage(embedded, ending, reason):
    engine, reply = embedded
    long = {"messages": HELLO, "n": 64, "debug_config": {"ignore_eos": True}}
    engine.chat_completion(json.dumps(long), "long")
    engine.abort("long") if ending == "abort" else engine.unload()
    assert reply()[-2]["choices"][0]["finish_reason"] == reason


def test_extra_body_counts_beside_debug_config_but_keeps_the_id_and_the_stream(embedded):
    engine, reply = embedded
    extra = {"max_tokens": 2, "logit_bias": {2: 100}, "stream": False, "request_id": "other"}
    request = REQUEST | {"extra_body": extra, "debug_config": {"ignore_eos": True}}
    assert engine.chat_completion(json.dumps(request), "one")
    last = reply()[-1]
    assert (last["id"], last["usage"]["completion_tokens"]) == ("one", 2)
