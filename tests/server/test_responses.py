"""Kinds of output that the small real model does not write."""

import asyncio
import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.tool_templates import WRITERS
from tokenmill.server.errors import ApiError
from tokenmill.server.response_store import ResponseStore

TOOLS = [
    {"type": "custom", "name": "shell"},
    {
        "type": "namespace",
        "name": "home",
        "description": "",
        "tools": [{"type": "function", "name": "clock"}],
    },
]
CALLS = WRITERS["hermes"]([("shell", {"input": 'ls "a"\n'}), ("home.clock", {})])
REPLY = f"<think>\nHm.</think>\n\nOne moment.\n{CALLS}"


@pytest.fixture
def respond(theatre):
    def respond(text, **body):
        theatre.will_write(text)
        request = {"model": "puppet", "input": "Hello", "tools": TOOLS} | body
        return theatre.http.post("/v1/responses", json=request)

    return respond


def test_reasoning_text_and_calls_stream_as_separate_items(respond):
    lines = respond(REPLY, stream=True).text.splitlines()
    data = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(data)
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    thoughts, message, shell, clock = output
    assert (thoughts.content[0].text, message.content[0].text) == ("Hm.", "One moment.")
    assert (shell.type, shell.name, shell.input) == ("custom_tool_call", "shell", 'ls "a"\n')
    assert (clock.namespace, clock.name, clock.arguments) == ("home", "clock", "{}")
    assert all(e.item_id == output[e.output_index].id for e in events if hasattr(e, "item_id"))


def test_output_goes_back_in_as_items_as_references_or_by_id(respond):
    first = respond(REPLY).json()
    result = {
        "type": "custom_tool_call_output",
        "call_id": first["output"][2]["call_id"],
        "output": "b",
    }
    hello = {"role": "user", "content": "Hello"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    ways = [
        {"input": [hello, *first["output"], result]},
        {"input": [hello, *references, result]},
        {"input": [hello, *({"id": item["id"]} for item in references), result]},
        {"input": [result], "previous_response_id": first["id"]},
    ]
    usages = [respond("Done.", **way).json()["usage"] for way in ways]
    assert usages[0]["input_tokens"] > first["usage"]["input_tokens"] + 80
    for usage in usages[1:]:
        assert usage["input_tokens_details"]["cached_tokens"] == usages[0]["input_tokens"] - 1


def test_a_call_that_is_cut_off_is_incomplete(respond):
    text = WRITERS["hermes"]([("shell", {"input": "z" * 200})])
    response = Response.model_validate(respond(text, max_output_tokens=100).json())
    (call,) = response.output
    assert (response.status, call.status, set(call.input)) == ("incomplete", "incomplete", {"z"})


def test_the_store_is_bounded_by_count_and_by_size():
    store = ResponseStore(most=2, most_characters=1000)
    for name in "abc":
        asyncio.run(store.add("ann", {"id": name, "output": [{"id": f"item {name}"}]}, []))
        asyncio.run(store.get("ann", "a"))
    with pytest.raises(ApiError, match="'item b' is not stored"):
        asyncio.run(store.item("ann", "item b", "input"))
    asyncio.run(store.add("ann", {"id": "large", "output": []}, [{"content": "z" * 920}]))
    assert asyncio.run(store.get("ann", "large")).conversation
    with pytest.raises(ApiError, match="'a' is not stored"):
        asyncio.run(store.get("ann", "a"))
