"""The dialects' translations into our request, which need no model."""

import pickle

import pytest
from pydantic import TypeAdapter

from tokenmill.api.openai.schema import ChatBody, CompletionBody
from tokenmill.api.openai.to_request import chat_request
from tokenmill.contracts.errors import BadRequestError, ContextLengthError, reported_as
from tokenmill.contracts.options import SamplingOptions, ServedDefaults
from tokenmill.frontend.request import Chat, JsonSchema, Request, ToolChoice
from tokenmill.frontend.validation import validate
from tokenmill.server.anthropic import to_request as anthropic
from tokenmill.server.anthropic.schema import MessageBody
from tokenmill.server.llm_inference.schema import PredictBody
from tokenmill.server.ollama import to_request as ollama
from tokenmill.server.ollama.schema import OllamaChatBody, OllamaOptions
from tokenmill.server.responses import to_request as responses
from tokenmill.server.responses.schema import ResponseBody
from tokenmill.text.messages import EarlierCall, Image, Message, ToolDefinition

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA, "strict": True}
URL = "data:image/*;base64,AAAA"
OPTIONS = {"temperature": 0.5, "max_tokens": 7, "stop": ["."]}


def expected(arguments):
    messages = [
        Message("system", ["Be brief."]),
        Message("user", [Image(URL), "Hello"]),
        Message("assistant", ["Wait."], "Hm.", [EarlierCall("a", "weather", arguments)]),
        Message("tool", ["Sunny"], call_id="a"),
    ]
    chat = Chat(messages, [ToolDefinition(**FUNCTION)], ToolChoice())
    return chat, OPTIONS


def from_openai():
    call = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
    parts = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "Hello"}]
    body = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "Sunny", "tool_call_id": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    }
    return chat_request(validate(ChatBody, body | OPTIONS))


def from_responses():
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Hello"}]
    given = {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": parts},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "Sunny"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    }
    body = validate(ResponseBody, given | {"temperature": 0.5, "max_output_tokens": 7, "stop": "."})
    return responses.to_request(body, body["input"], responses.Toolbox(body), "id")


def from_anthropic():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/*", "data": "AAAA"}}
    reply = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Sunny"}
    given = {
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": [image, {"type": "text", "text": "Hello"}]},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"input_schema": SCHEMA, **FUNCTION}],
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    }
    options = {"temperature": 0.5, "max_tokens": 7, "stop_sequences": ["."]}
    return anthropic.to_request(validate(MessageBody, given | options), "id")


def from_ollama():
    call = {"id": "a", "function": {"name": "weather", "arguments": {}}}
    given = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello", "images": ["AAAA"]},
            {"role": "assistant", "content": "Wait.", "thinking": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "Sunny"},
        ],
        "tools": [{"function": FUNCTION}],
        "format": SCHEMA,
        "options": {"temperature": 0.5, "num_predict": 7, "stop": ["."]},
    }
    body = validate(OllamaChatBody, given)
    return ollama.to_request(body, ollama.chat_input(body))[0]


@pytest.mark.parametrize(
    ("translate", "arguments"),
    [(from_openai, "{}"), (from_responses, "{}"), (from_anthropic, {}), (from_ollama, {})],
)
def test_one_conversation_is_one_request_in_every_dialect(translate, arguments):
    request = translate()
    format = JsonSchema(SCHEMA, strict=translate is not from_ollama)
    assert (request.input, request.options, request.format) == (*expected(arguments), format)


@pytest.mark.parametrize("translate", [from_openai, from_responses, from_anthropic, from_ollama])
def test_no_dialect_adds_to_what_a_template_shows_of_a_tool(translate, monkeypatch):
    monkeypatch.delitem(FUNCTION, "strict")
    (tool,) = translate().input.tools
    assert tool.for_template() == {"type": "function", "function": FUNCTION}


def test_a_request_is_plain_data():
    request, adapter = from_openai(), TypeAdapter(Request)
    assert adapter.validate_json(adapter.dump_json(request)) == request
    assert pickle.loads(pickle.dumps(request)) == request


@pytest.mark.parametrize(
    "kind",
    [
        ChatBody,
        CompletionBody,
        ResponseBody,
        MessageBody,
        OllamaOptions,
        PredictBody,
        ServedDefaults,
    ],
)
def test_every_form_has_the_declared_sampling_options(kind):
    for name, declaration in SamplingOptions.__annotations__.items():
        assert kind.__annotations__[name] == declaration


def test_renaming_a_field_leaves_the_users_text_alone():
    with pytest.raises(BadRequestError) as caught, reported_as(lambda path: ("text", *path)):
        raise BadRequestError(["The format 'format' is not ", ("format", 0), "."], ("format", 0))
    assert str(caught.value) == "The format 'format' is not text.format[0]."
    assert caught.value.param == "text.format[0]"


def test_an_error_keeps_its_code_and_path_in_another_process():
    sent = pickle.dumps(ContextLengthError(9, 8, ("input", 1), remedy="Shorten it."))
    with pytest.raises(BadRequestError) as caught, reported_as(lambda _: ("prompt",)):
        raise pickle.loads(sent)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    assert "but prompt has 9 tokens" in str(caught.value)
