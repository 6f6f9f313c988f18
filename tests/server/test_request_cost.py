"""What one request may cost. benchmarks/costly_requests.py has the full sizes."""

import asyncio
import gc
import json
import threading
import tracemalloc
import types
import weakref

import pytest

from tests.support.faults import wait_until
from tests.support.servers import server_in_thread
from tokenmill import Engine
from tokenmill.api.openai.schema import ChatBody, CompletionBody, EmbeddingBody
from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.schema import ModelFile
from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import SamplingParams
from tokenmill.engine.logits_processors import RequestProcessors
from tokenmill.frontend import validation
from tokenmill.server import runner
from tokenmill.server.anthropic.schema import MessageBody
from tokenmill.server.llama_cpp import schema as llama_cpp
from tokenmill.server.llm_inference.schema import PredictBody
from tokenmill.server.ollama.schema import GenerateBody
from tokenmill.server.openai.schema import DetokenizeBody
from tokenmill.server.responses.schema import ResponseBody
from tokenmill.system.offload import offload

HALVES = [0.5] * 1000
KEYS = dict.fromkeys(map(str, range(1000)), 0.5)
SAID = [{"role": "user", "content": HALVES}]


@pytest.fixture(scope="module")
def http(tiny):
    with server_in_thread([{"name": "tiny", "model": str(tiny), "preload": True}]) as server:
        yield server.http


def refusal(http, path, status=400, **body):
    response = http.post(path, json=body)
    assert response.status_code == status, response.text[:300]
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionBody, {"prompt": HALVES}),
        (CompletionBody, {"prompt": [HALVES] * 9}),
        (CompletionBody, {"prompt": "a", "response_format": {"type": "text", **KEYS}}),
        (CompletionBody, {"prompt": "a", "logit_bias": dict.fromkeys(KEYS, "a")}),
        (ChatBody, {"messages": SAID * 9}),
        (EmbeddingBody, {"input": HALVES}),
        (DetokenizeBody, {"tokens": HALVES}),
        (MessageBody, {"messages": SAID}),
        (ResponseBody, {"input": SAID, "metadata": KEYS}),
        (GenerateBody, {"context": HALVES}),
        (llama_cpp.LlamaCppCompletionBody, {"prompt": HALVES}),
        (PredictBody, {"prompt": "a", "allowed_token_ids": HALVES}),
    ],
)
def test_validation_stops_at_the_first_few_errors(kind, body, monkeypatch):
    counts = []
    monkeypatch.setattr(
        validation, "worst_problem", lambda problems, _: counts.append(len(problems)) or ([], "")
    )
    with pytest.raises(BadRequestError):
        validation.validate(kind, body)
    assert counts[0] < 20


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["a"] * 8193, r"input: .* at most 8192 items"),
        ([[1]] * 8193, r"input: .* at most 8192 items"),
        (["a", "b", 3], r"input\[2\]: .* string"),
        ([1] * 9000 + ["a"], r"input\[9000\]: .* number"),
    ],
)
def test_the_message_is_that_of_the_form_that_was_meant(given, message):
    with pytest.raises(BadRequestError, match=message):
        validation.validate(EmbeddingBody, {"input": given})


def test_a_version_in_quotes():
    with pytest.raises(ValueError, match="version: .* the number 1, without quotes"):
        parse(ModelFile, {"version": "1", "models": ["a"]}, lambda _, text: ValueError(text))


def test_a_bodys_values_are_counted_outside_its_strings(http):
    lists = [[]] * limits.MAX_BODY_CONTAINERS
    assert "objects and arrays" in refusal(http, "/v1/completions", 413, prompt="\\", other=lists)
    assert "strings" in refusal(http, "/v1/completions", 413, prompt=[""] * limits.MAX_BODY_STRINGS)
    body = {"prompt": "a", "max_tokens": 1, "user": '\\"' + json.dumps(lists)}
    assert http.post("/v1/completions", json=body).status_code == 200


def test_json_within_a_string_is_counted_before_it_is_parsed(http):
    text = json.dumps({"a": [[]] * limits.MAX_BODY_CONTAINERS})
    format = {"type": "json_object", "schema": text}
    assert "arrays" in refusal(http, "/v1/completions", prompt="a", response_format=format)
    calls = [{"function": {"name": "f", "arguments": text}}]
    messages = [{"role": "assistant", "tool_calls": calls}]
    assert "arrays" in refusal(http, "/v1/chat/completions", messages=messages)


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 20}, {"echo": True, "logprobs": 20}])
def test_the_products_of_options_are_bounded(http, fields):
    message = refusal(http, "/v1/completions", prompt=[[5] * 200] * 8, n=128, **fields)
    assert "4300800 log probabilities" in message


def test_what_every_choice_repeats_is_bounded(http, monkeypatch):
    salted = refusal(http, "/completion", prompt="a", n_cmpl=128, cache_salt="a" * 600_000)
    assert "characters into the reply" in salted
    monkeypatch.setattr(limits, "MAX_ECHOED_CHARACTERS", 99)
    assert "echo would put 100" in refusal(http, "/v1/completions", prompt="a", n=100, echo=True)
    assert "tokens would put" in refusal(http, "/detokenize", tokens=[50] * 100)
    monkeypatch.setattr(limits, "MAX_REQUEST_TOKENS", 99)
    assert "100 tokens in all" in refusal(http, "/v1/completions", prompt=[5] * 10, n=10)


def test_a_reply_is_refused_only_once_it_is_sure_to_be_too_large(tiny, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGPROBS", 30)
    asked = {"prompt": [5], "logprobs": 2, "max_tokens": 20, "allowed_token_ids": [50]}
    with Engine(str(tiny)) as engine:
        with pytest.raises(BadRequestError, match="at least 60 log"):
            engine.completions.create(**asked, ignore_eos=True)
        with pytest.raises(BadRequestError, match=r"at least [3-5]\d log"):
            engine.completions.create(**asked)
        assert engine.completions.create(**asked, stop_token_ids=[50]).usage.completion_tokens == 1
        assert list(engine.completions.create(**asked, stream=True))[-1].choices[0].finish_reason


def test_log_probabilities_take_little_more_memory_than_their_json(http):
    body = {"prompt": [5] * 100, "max_tokens": 1, "prompt_logprobs": 20, "n": 16}
    http.post("/v1/completions", json=body | {"n": 1})
    tracemalloc.start()
    try:
        with http.stream("POST", "/v1/completions", json=body) as response:
            size = sum(map(len, response.raise_for_status().iter_raw()))
        assert tracemalloc.get_traced_memory()[1] < 5 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("path", "field", "shape"),
    [
        ("/v1/completions", "prompt", str),
        ("/v1/responses", "input", str),
        ("/v1/messages", "messages", lambda text: [{"role": "user", "content": text}]),
        ("/completion", "prompt", lambda text: [text, "a"]),
    ],
)
def test_a_prompt_far_over_the_window_is_not_counted_to_its_end(http, path, field, shape):
    assert "has more than" in refusal(http, path, **{field: shape("a b " * 100_000)})


def test_llama_cpps_results_have_the_documented_form(http):
    body = {"prompt": ["a", [5]], "n_predict": 2, "n_probs": 2, "ignore_eos": True}
    for result in http.post("/completion", json=body).json():
        assert llama_cpp.LlamaCppCompletion(**result).model_dump() == result


def test_a_small_job_passes_any_number_of_large_ones():
    async def run():
        gate = threading.Event()
        large = asyncio.gather(*(offload(10**6, gate.wait, 60) for _ in range(64)))
        await asyncio.sleep(0)
        await offload(100, gate.set)
        return await large

    assert all(asyncio.run(run()))


@pytest.mark.parametrize("penalty", [1.0, 1.2])
def test_choices_share_their_biases_and_their_prompts_penalties(penalty):
    biases = dict.fromkeys(range(limits.MAX_LOGIT_BIASES), 0.5)
    params = SamplingParams({"repetition_penalty": penalty}, logit_bias=biases, seed=0)
    prompt, processors = Prompt(list(range(16_000, 20_000))), RequestProcessors(params)
    tracemalloc.start()
    choices = [processors.start(prompt, 8) for _ in range(limits.MAX_CHOICES)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40e6
    before = choices[1].records().copy()
    for token in (5, 30_000):
        choices[0].count(token)
    assert choices[1].records().tolist() == before.tolist()
    penalized = {token for token, factor, _ in choices[0].records().tolist() if factor != 1}
    assert penalized == (set() if penalty == 1 else {5, 30_000, *prompt.tokens})


TOO_LONG = "Hello there. " * 3000
LONG_CHAT = {"messages": [{"role": "user", "content": TOO_LONG}], "max_tokens": 1}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", LONG_CHAT),
        ("/v1/chat/completions", LONG_CHAT | {"stream": True}),
        ("/v1/chat/completions", LONG_CHAT | {"temperature": "warm"}),
        ("/v1/chat/completions", LONG_CHAT | {"model": "missing"}),
        ("/v1/completions", {"prompt": TOO_LONG}),
        ("/v1/embeddings", {"input": TOO_LONG}),
        ("/v1/responses", {"input": TOO_LONG}),
        ("/v1/messages", LONG_CHAT | {"stream": True}),
        ("/api/generate", {"prompt": TOO_LONG, "truncate": False}),
        ("/completion", {"prompt": TOO_LONG}),
    ],
)
def test_a_refused_request_is_freed_without_the_collector(http, path, body):
    assert http.post(path, json={"model": "tiny"} | body).is_client_error
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert http.post(path, json={"model": "tiny"} | body).is_client_error
        http.get("/health")  # The handler has ended by then.
        gc.collect()
        frames = [one.f_code.co_qualname for one in gc.garbage if isinstance(one, types.FrameType)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not frames


def test_a_server_collects_garbage_however_few_objects_it_makes(http, monkeypatch):
    def cycle():
        pass

    monkeypatch.setattr(runner, "_TICKS_A_COLLECTION", 1)
    monkeypatch.setattr(runner, "_TICKS_A_FULL_COLLECTION", 2)
    usual, watched = gc.get_threshold(), weakref.ref(cycle)
    gc.set_threshold(10**9)
    try:
        cycle.itself = cycle
        del cycle
        wait_until(lambda: watched() is None)
    finally:
        gc.set_threshold(*usual)
