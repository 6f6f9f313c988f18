"""The official client, against a real server process and real weights."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.checkpoints import SMOL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER_QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Capital(BaseModel):
    city: str
    continent: Literal["Europe", "Asia"]


class GetWeather(BaseModel):
    """Get the current weather in a city."""

    city: str


@pytest.fixture
def client(smol_server):
    """It checks every reply against the package's types."""
    return smol_server.client.with_options(_extra_kwargs={"_strict_response_validation": True})


def chat(client, **options):
    defaults = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 24}
    return client.chat.completions.create(**defaults | options)


def test_models(client):
    (model,) = client.models.list()
    assert client.models.retrieve(SMOL) == model
    assert (model.id, model.max_model_len) == (SMOL, 8192)
    with pytest.raises(openai.NotFoundError, match=SMOL):
        chat(client, model="gpt-4")
    assert chat(client, model=f"HF://{SMOL}", max_tokens=1).model == SMOL


def test_a_chat_whole_and_streamed(client):
    whole = chat(client)
    assert "Paris" in whole.choices[0].message.content
    options = {"temperature": 0, "max_tokens": 24, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model=SMOL, messages=QUESTION, **options) as stream:
        joined = stream.get_final_completion()
    message = joined.choices[0].message
    assert (message.role, message.content) == ("assistant", whole.choices[0].message.content)
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert joined.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_several_choices_with_logprobs(client):
    options = {"n": 3, "temperature": 1.5, "seed": 1, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **options)
    assert len({choice.message.content for choice in whole.choices}) == 3
    streamed = [[], [], []]
    for chunk in chat(client, **options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].logprobs.content
    assert streamed == [choice.logprobs.content for choice in whole.choices]
    assert all(len(entry.top_logprobs) == 2 for entry in streamed[0])


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "seed": 7}])
def test_logprobs_are_identical_alone_under_load_and_from_a_warm_cache(client, sampling):
    def logprobs(salt):
        reply = chat(client, **sampling, logprobs=True, extra_body={"cache_salt": salt})
        return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens

    alone, cached = logprobs(f"a{sampling}")
    assert cached == 0
    warm, cached = logprobs(f"a{sampling}")
    assert (warm, cached > 0) == (alone, True)
    with ThreadPoolExecutor(8) as pool:
        noise = [[{"role": "user", "content": f"Count to {n}. " * 9 * n}] for n in range(5)]
        others = [pool.submit(chat, client, messages=messages) for messages in noise]
        assert list(pool.map(logprobs, [f"{n}{sampling}" for n in range(3)])) == [(alone, 0)] * 3
        assert all(other.result().choices for other in others)


def test_parse(client):
    reply = client.chat.completions.parse(
        model=SMOL, messages=QUESTION, response_format=Capital, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop(client, streams):
    def turn(messages, **options):
        tools = [openai.pydantic_function_tool(GetWeather, name="get_weather")]
        options |= {"model": SMOL, "messages": messages, "tools": tools, "temperature": 0}
        if not streams:
            return client.chat.completions.parse(**options).choices[0]
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    first = turn(WEATHER_QUESTION, tool_choice="required")
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")
    result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees and sunny"}
    second = turn([*WEATHER_QUESTION, first.message, result])
    assert second.finish_reason == "stop"
    assert "sunny" in second.message.content


def test_completions_as_evaluation_harnesses_use_them(smol_server):
    texts = ["The capital of France is Paris", "The capital of France is potato"]
    tokens = [
        smol_server.http.post("/tokenize", json={"prompt": t}).json()["tokens"] for t in texts
    ]
    options = {"model": SMOL, "echo": True, "logprobs": 1, "max_tokens": 0}
    by_text = smol_server.client.completions.create(prompt=texts, **options)
    assert (
        smol_server.client.completions.create(prompt=tokens, **options).choices == by_text.choices
    )
    right, wrong = (choice.logprobs.token_logprobs for choice in by_text.choices)
    assert right[0] is None
    assert right[-1] > wrong[-1] + 5
    assert [choice.text for choice in by_text.choices] == texts
    assert by_text.usage.total_tokens == sum(map(len, tokens))


def test_context_overflow_is_recognisable(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as caught:
        chat(client, messages=[{"role": "user", "content": "word " * 9000}], stream=True)
    assert caught.value.code == "context_length_exceeded"


def respond(client, **options):
    return client.responses.create(**{"model": SMOL, "temperature": 0} | options)


def test_responses_continue_from_the_store(client):
    first = respond(client, input=QUESTION[0]["content"])
    answer = chat(client, max_tokens=None).choices[0].message
    assert (first.status, first.output_text) == ("completed", answer.content)
    assert client.responses.retrieve(first.id) == first

    follow_up = {"role": "user", "content": "And of Italy?"}
    expected = chat(client, messages=[*QUESTION, answer, follow_up], max_tokens=5)
    by_id = respond(client, input=[follow_up], previous_response_id=first.id, max_output_tokens=5)
    by_items = respond(client, input=[*QUESTION, *first.output, follow_up], max_output_tokens=5)
    assert by_id.output_text == by_items.output_text == expected.choices[0].message.content
    assert by_id.usage.input_tokens == expected.usage.prompt_tokens
    assert (by_id.status, by_id.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    client.responses.delete(first.id)
    for gone in (first.id, respond(client, input="Hi", store=False, max_output_tokens=1).id):
        with pytest.raises(openai.NotFoundError):
            respond(client, input="Hi", previous_response_id=gone)


def test_a_streamed_response_has_the_full_sequence(client):
    options = {"input": QUESTION, "include": ["message.output_text.logprobs"]}
    events = list(respond(client, **options, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    text = "".join(event.delta for event in deltas)
    assert text == events[-1].response.output_text == respond(client, **options).output_text
    assert text == "".join(entry.token for event in deltas for entry in event.logprobs)


def test_responses_parse_and_call_tools(client):
    parsed = client.responses.parse(model=SMOL, input=QUESTION, text_format=Capital, temperature=0)
    assert parsed.output_parsed.city == "Paris"

    function = {"name": "get_weather", "parameters": GetWeather.model_json_schema(), "strict": True}
    options = {"model": SMOL, "tools": [{"type": "function", **function}], "temperature": 0}
    with client.responses.stream(
        input=WEATHER_QUESTION, tool_choice="required", **options
    ) as stream:
        pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    (call,) = first.output
    assert json.loads(call.arguments) == json.loads("".join(pieces)) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}
    second = respond(client, input=[result], previous_response_id=first.id, **options)
    assert "17" in second.output_text
