"""A conversation's pictures are decoded and encoded once, however often it sends them."""

import base64
import threading
import time
from collections import Counter

import httpx
import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.images import about, data_url, file_of, noise
from tests.support.servers import server_in_thread
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.engine import encoder
from tokenmill.engine.pacer import Pacer
from tokenmill.frontend import pictures
from tokenmill.system.bounded_cache import BoundedCache

GREEDY = {"max_tokens": 2, "temperature": 0, "logprobs": True}


@pytest.fixture
def work(monkeypatch):
    """Counts the pictures that are decoded, and the tiles that are encoded."""
    counts, decode, encode = Counter(), pictures.decoded_image, CpuExecutor.encode

    def counted_decode(data):
        counts["decoded"] += 1
        return decode(data)

    def counted_encode(executor, program, batch, seconds):
        counts["encoded"] += len(batch.past_lens) * (program == "vision")
        return encode(executor, program, batch, seconds)

    monkeypatch.setattr(pictures, "decoded_image", counted_decode)
    monkeypatch.setattr(CpuExecutor, "encode", counted_encode)
    return counts


def as_base64(picture):
    return base64.b64encode(file_of(picture)).decode()


def chat(own, shot):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = about(shot)[0] | {"role": "tool", "tool_call_id": "1"}
    turns = [*about(*own), {"role": "assistant", "tool_calls": [call]}, result]
    return "/v1/chat/completions", "messages", turns, {}


def responses(own, shot):
    def parts(*given):
        return [{"type": "input_image", "image_url": data_url(one)} for one in given]

    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": parts(shot)}
    return "/v1/responses", "input", [{"role": "user", "content": parts(*own)}, call, result], {}


def anthropic(own, shot):
    def blocks(*given):
        source = {"type": "base64", "media_type": "image/png"}
        return [{"type": "image", "source": source | {"data": as_base64(one)}} for one in given]

    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks(shot)}
    turns = [("user", blocks(*own)), ("assistant", [call]), ("user", [result])]
    turns = [{"role": role, "content": content} for role, content in turns]
    return "/v1/messages", "messages", turns, {"max_tokens": 1}


def ollama(own, shot):
    turns = [
        {"role": "user", "images": list(map(as_base64, own))},
        {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]},
        {"role": "tool", "tool_name": "look", "images": [as_base64(shot)]},
    ]
    return "/api/chat", "messages", turns, {"stream": False}


@pytest.fixture(scope="module")
def http(family_folder):
    model = str(family_folder("qwen3_5 with pictures"))  # Its recurrent state resumes early.
    entry = {"name": "m", "model": model, "defaults": {"max_tokens": 1}}
    with server_in_thread([entry]) as server, httpx.Client(base_url=server.url) as client:
        yield client


@pytest.mark.parametrize(("seed", "dialect"), list(enumerate([chat, responses, anthropic, ollama])))
def test_a_follow_up_does_no_work_for_earlier_pictures(http, work, seed, dialect):
    *own, shot = (noise(3 * seed + number) for number in range(3))
    path, key, turns, fields = dialect(own, shot)
    later = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "And?"}]
    for conversation in (turns, [*turns, *later]):
        reply = http.post(path, json={"model": "m", key: conversation, **fields})
        assert reply.status_code == 200, reply.text
        assert work == {"decoded": 3, "encoded": 3}


def test_a_picture_after_another_prefix_is_kept_for_its_cache_salt_only(family_folder, work):
    def scores(*parts, **options):
        reply = engine.chat.completions.create(messages=about(*parts), **GREEDY | options)
        return reply.choices[0].logprobs

    with quiet_engine(family_folder("qwen3_vl")) as engine:
        scores("One", noise(0), "and", noise(0))
        kept = scores("Two", noise(0))
        assert work == {"decoded": 1, "encoded": 1}
        assert scores("Two", noise(0), cache_salt="other") == kept
        assert work == {"decoded": 2, "encoded": 2}


def test_the_cache_drops_the_oldest_value_unless_it_is_spared():
    cache = BoundedCache(10)
    for key in "abc":
        cache.put(key, key, 4)
    cache.put("huge", 0, 11)
    cache.put("d", "d", 4, spared="b")
    assert [cache.get(key) for key in ("a", "b", "c", "d", "huge")] == [None, "b", "c", None, None]


def test_a_large_pictures_features_are_computed_beside_the_steps(family_folder, monkeypatch):
    def scores():
        with quiet_engine(family_folder("qwen3_vl")) as engine:
            reply = engine.chat.completions.create(messages=about(noise(0)), **GREEDY)
        return reply.choices[0].logprobs

    def slow_batch(inputs):
        threads.append(threading.current_thread().name)
        time.sleep(0.02)
        return batch_of(inputs)

    expected, batch_of, threads = scores(), encoder.encoder_input_batch, []
    monkeypatch.setattr(encoder, "_MOST_ROWS_AT_ONCE", 0)
    monkeypatch.setattr(encoder, "encoder_input_batch", slow_batch)
    monkeypatch.setattr(Pacer, "seconds", lambda pacer, priority: 0.001)
    assert scores() == expected
    assert threads == ["tokenmill-features_0"]
