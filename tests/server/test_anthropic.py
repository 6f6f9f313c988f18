"""With Anthropic's own client."""

import base64
import re

import anthropic
import pytest

from tests.support.checkpoints import HELLO, SMOL
from tests.support.images import about, file_of, noise
from tests.support.tool_templates import WRITERS

WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CALLS = WRITERS["hermes"]([("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})])
REPLY = f"<think>\nHm.</think>\n\nOne moment.\n{CALLS}"
GREEDY = {"extra_body": {"temperature": 0}}


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def both_ways(server, **request):
    """The whole reply, which must be the streamed one too."""
    request = {"model": "puppet", "max_tokens": 400, "messages": HELLO} | request
    with client_of(server) as client:
        whole = client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
    assert parts_of(streamed) == parts_of(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    return whole


def parts_of(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_thinking_text_and_calls_and_their_way_back(theatre):
    theatre.will_write(REPLY)
    reply = both_ways(theatre, tools=[WEATHER])
    cities = [("tool_use", {"city": "Oslo"}), ("tool_use", {"city": "Rome"})]
    assert parts_of(reply) == [("thinking", "Hm."), ("text", "One moment."), *cities]
    assert reply.stop_reason == "tool_use"

    first, second = (block.id for block in reply.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": "Snow"},
        {"type": "tool_result", "tool_use_id": second, "content": "Down", "is_error": True},
        {"type": "text", "text": "Thanks"},
    ]
    history = [*HELLO, {"role": "assistant", "content": reply.content}]
    history += [{"role": "user", "content": results}]
    theatre.will_write("Fine.")
    answer = both_ways(theatre, tools=[WEATHER], messages=history)
    assert answer.stop_reason == "end_turn"
    for text in ('"Rome"', "Snow", "Error: Down", "Thanks"):
        assert text in theatre.puppet.prompt
    count = client_of(theatre).messages.count_tokens
    assert count(model="puppet", messages=history, tools=[WEATHER]).input_tokens == prompt_tokens(
        answer
    )


def test_a_call_that_the_limit_cuts_is_a_length_stop(theatre):
    theatre.will_write(WRITERS["hermes"]([("weather", {"city": "Oslo " * 100})]))
    reply = client_of(theatre).messages.create(
        model="puppet", messages=HELLO, tools=[WEATHER], max_tokens=90
    )
    assert (reply.stop_reason, parts_of(reply)) == ("max_tokens", [("tool_use", {})])


def test_a_stop_sequence_is_named(theatre):
    theatre.will_write("One, two; three.")
    reply = both_ways(theatre, stop_sequences=["three", "o;"])
    assert parts_of(reply) == [("text", "One, tw")]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "o;")


def test_a_last_assistant_turn_is_continued(theatre):
    theatre.will_write(" is blue.")
    reply = both_ways(theatre, messages=[*HELLO, {"role": "assistant", "content": "The sky"}])
    assert theatre.puppet.prompt.endswith("<|im_start|>assistant:The sky")
    assert parts_of(reply) == [("text", " is blue.")]


def test_an_image_gives_the_text_of_a_chat(theatre):
    data = base64.b64encode(file_of(noise(0))).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "this"}]}]
    reply = both_ways(theatre, model="seeing", messages=messages, max_tokens=8, **GREEDY)
    chat = theatre.client.chat.completions.create(
        model="seeing", messages=about(noise(0), "this"), temperature=0
    )
    assert parts_of(reply) == [("text", chat.choices[0].message.content)]
    assert prompt_tokens(reply) == chat.usage.prompt_tokens


def agent_tool(number):
    path = {"type": "string", "format": "uri", "pattern": "^(?!-).*$", "description": "A path"}
    edit = {"type": "object", "properties": {"old": path, "all": {"type": "boolean"}}}
    properties = {
        "edits": {"type": "array", "items": edit, "minItems": 1, "uniqueItems": True},
        "mode": {"enum": ["read", "write"]},
        "env": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    }
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
    schema |= {"properties": properties, "required": ["mode"], "additionalProperties": False}
    return {"name": f"mcp__files__tool_{number}", "input_schema": schema}


@pytest.mark.parametrize("is_result", [False, True])
def test_options_within_objects_are_named_if_they_have_no_effect(smol_server, is_result):
    def ignored(cites, tool, thinking):
        source = {"type": "text", "media_type": "text/plain", "data": "It rains."}
        blocks = [{"type": "document", "source": source, "citations": {"enabled": cites}}]
        turns = [{"role": "user", "content": blocks}]
        if is_result:
            call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
            result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
            turns = [*HELLO, {"role": "assistant", "content": [call]}]
            turns.append({"role": "user", "content": [result]})
        request = {"model": SMOL, "messages": turns, "tools": [WEATHER | tool]}
        request["thinking"] = {"type": "adaptive"} | thinking
        with client_of(smol_server) as client:
            routes = client.messages.with_raw_response
            replies = [routes.count_tokens(**request), routes.create(**request, max_tokens=1)]
        return {reply.headers.get("x-tokenmill-ignored") for reply in replies}

    named = "thinking.display,tools.defer_loading,citations"
    assert ignored(True, {"defer_loading": True}, {"display": "omitted"}) == {named}
    assert ignored(False, {"cache_control": {"type": "ephemeral"}}, {"display": None}) == {None}


def test_a_coding_agents_traffic_reuses_its_prefix(smol_server):
    def ask(turn):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"},
            {"type": "text", "text": "You edit code.", "cache_control": {"type": "ephemeral"}},
        ]
        return client_of(smol_server).messages.with_raw_response.create(
            model=SMOL,
            max_tokens=60,
            system=system,
            messages=[*HELLO, {"role": "system", "content": "Be brief."}, *HELLO],
            tools=[{"type": "web_search_20250305", "name": "web"}, *map(agent_tool, range(8))],
            tool_choice={"type": "tool", "name": "mcp__files__tool_7"},
            metadata={"user_id": "someone"},
            extra_query={"beta": "true"},
            **GREEDY,
        )

    first, second = ask(1), ask(2)
    assert first.headers["x-tokenmill-ignored"] == "tools[0]"
    first, second = first.parse(), second.parse()
    assert first.content[0].name == "mcp__files__tool_7"
    assert parts_of(second) == parts_of(first)
    assert (second.usage.input_tokens, prompt_tokens(second)) == (1, prompt_tokens(first))


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"messages": [{"role": "user", "content": "a b " * 900}]}, 400, "^prompt is too long: "),
        ({"messages": [{"role": "user", "content": [{"type": "x"}]}]}, 400, r"content\[0\].type"),
        (
            {"tools": [{"type": "bash_1"}, {"name": "a", "input_schema": {"type": "array"}}]},
            400,
            r"^tools\[1\].input_schema: ",
        ),
        ({"mcp_servers": [{}]}, 400, "mcp_servers is not supported"),
        ({"stop": "a"}, 400, "stop belongs to chat completions"),
    ],
)
def test_errors_have_anthropics_shape(theatre, fields, status, message):
    with pytest.raises(anthropic.APIStatusError) as caught:
        client_of(theatre).messages.create(
            model="tiny", messages=HELLO, max_tokens=4, stream=True, extra_body=fields
        )
    assert (caught.value.status_code, caught.value.body["type"]) == (status, "error")
    assert re.search(message, caught.value.body["error"]["message"])


def test_models_are_listed(theatre):
    assert [model.id for model in client_of(theatre).models.list()][:2] == ["puppet", "tiny"]
