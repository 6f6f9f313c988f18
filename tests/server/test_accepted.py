"""What OpenAI's, Anthropic's, vLLM's and llama.cpp's servers accept, sent by the real clients."""

import base64

import anthropic
import openai
import pytest

from tests.support.checkpoints import HELLO
from tests.support.images import file_of, noise
from tests.support.tool_templates import CLOCK, WRITERS

PNG = base64.b64encode(file_of(noise(0))).decode()
PNG_URL = f"data:image/png;base64,{PNG}"
PDF = base64.b64encode(b"%PDF-1.7").decode()
NOTES = "data:text/plain;base64," + base64.b64encode(b"Buy milk").decode()
SHELL = {"type": "custom", "custom": {"name": "shell"}}

# The client marks plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def stage(theatre):
    theatre.will_write("Done.")
    return theatre


def chat(stage, messages=HELLO, model="puppet", **fields):
    create = stage.client.chat.completions.with_raw_response.create
    return create(model=model, messages=messages, extra_body=fields)


def complete(stage, prompt="Hello", model="tiny", **fields):
    create = stage.client.completions.with_raw_response.create
    return create(model=model, prompt=prompt, extra_body=fields)


def text_of(response):
    return response.parse().choices[0].text


def respond(stage, items, model="puppet"):
    return stage.client.responses.with_raw_response.create(model=model, input=items)


def message(stage, turns, model="puppet"):
    with anthropic.Anthropic(base_url=stage.url, api_key="none", max_retries=0) as client:
        return client.messages.with_raw_response.create(model=model, messages=turns, max_tokens=8)


def assert_in_order(prompt, *texts):
    for text in texts:
        assert text in prompt
        prompt = prompt.partition(text)[2]


def chat_with_picture(stage, model, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    parts = [{"type": "text", "text": "Shot"}, {"type": "image_url", "image_url": {"url": PNG_URL}}]
    result = {"role": "tool", "tool_call_id": "1", "content": parts}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    response = chat(stage, messages, model, **fields)
    return response.headers, response.parse().usage.prompt_tokens


def response_with_picture(stage, model):
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    parts = [{"type": "input_text", "text": "Shot"}, {"type": "input_image", "image_url": PNG_URL}]
    result = {"type": "function_call_output", "call_id": "1", "output": parts}
    response = respond(stage, [*HELLO, call, result], model)
    return response.headers, response.parse().usage.input_tokens


def answered_with(*blocks):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}
    return [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def message_with_picture(stage, model):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    response = message(stage, answered_with({"type": "text", "text": "Shot"}, image), model)
    usage = response.parse().usage
    return response.headers, usage.input_tokens + usage.cache_read_input_tokens


WITH_PICTURE = [chat_with_picture, response_with_picture, message_with_picture]


@pytest.mark.parametrize("ask", WITH_PICTURE)
def test_a_text_model_gets_a_placeholder_for_a_results_picture(stage, ask):
    headers, _ = ask(stage, "puppet")
    assert headers["x-tokenmill-ignored"] == "tool_result.image"
    assert "Shot\n[An image is left out" in stage.puppet.prompt


def test_a_vision_model_sees_a_results_picture_in_every_dialect(stage):
    headers, counts = zip(*(ask(stage, "seeing") for ask in WITH_PICTURE), strict=True)
    assert not any("x-tokenmill-ignored" in one for one in headers)
    assert len(set(counts)) == 1


def test_a_pdf_is_left_out_of_a_result_and_refused_from_the_user(stage):
    source = {"type": "base64", "media_type": "application/pdf", "data": PDF}
    pdf = {"type": "document", "source": source}
    assert message(stage, answered_with(pdf)).headers["x-tokenmill-ignored"] == "tool_result.file"
    assert "[A file is left out" in stage.puppet.prompt
    with pytest.raises(anthropic.BadRequestError, match="not PDFs"):
        message(stage, [{"role": "user", "content": [pdf]}])
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\]: only text"):
        chat(stage, [{"role": "user", "content": [{"type": "file", "file": {"file_data": PDF}}]}])


def test_a_history_from_anthropics_servers(stage):
    def text(words):
        return {"type": "text", "text": words}

    page = {"type": "web_search_result", "title": "Fjords", "url": "u", "encrypted_content": "ZZZ"}
    answer = [
        {"type": "compaction", "content": "Summary"},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [page]},
        text("Found"),
    ]
    question = [
        {"type": "search_result", "title": "Guide", "source": "wiki", "content": [text("Cold")]},
        {"type": "document", "source": {"type": "content", "content": [text("Atlas")]}},
    ]
    turns = [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
    message(stage, [{"role": "user", "content": "Forgotten"}, *turns])
    prompt = stage.puppet.prompt
    assert_in_order(prompt, "Summary", "Oslo", "Fjords", "Found", "Guide\nwiki\nCold\nAtlas")
    assert "ZZZ" not in prompt
    assert "Forgotten" not in prompt


def test_a_history_from_openais_servers(stage):
    search = {"type": "search", "query": "Oslo"}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [SHELL | {"name": "patch"}]},
        {"role": "user", "content": [{"type": "input_file", "filename": "a", "file_data": NOTES}]},
        {"type": "mcp_list_tools", "id": "0", "server_label": "maps", "tools": []},
        {"type": "web_search_call", "id": "1", "status": "completed", "action": search},
        {"type": "mcp_call", "id": "2", "name": "route", "arguments": "{}", "output": "North"},
        {"type": "shell_call", "call_id": "3", "action": {"commands": ["pwd"]}},
        {"type": "shell_call_output", "call_id": "3", "output": [{"stdout": "/srv"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot"}]},
        {"role": "user", "content": "Why?"},
    ]
    response = respond(stage, items)
    assert response.headers["x-tokenmill-ignored"] == "input.mcp_list_tools"
    texts = ["patch", "a\nBuy milk", "web_search", "Oslo", "route", "North", "pwd", "/srv"]
    assert_in_order(stage.puppet.prompt, *texts, "I cannot", "Why?")
    count = stage.client.responses.input_tokens.count(model="puppet", input=items)
    assert count.input_tokens == response.parse().usage.input_tokens


def test_an_empty_last_answer_leaves_one_open_turn(stage):
    chat(stage)
    plain = stage.puppet.prompt
    for ask in (chat, respond, message):
        ask(stage, [*HELLO, {"role": "assistant", "content": ""}])
        assert stage.puppet.prompt == plain


def test_custom_tools_on_chat(stage):
    calls = [("shell", {"input": 'ls "a"\n'}), ("clock", {}), ("shell", {"input": "pwd"})]
    stage.will_write(WRITERS["hermes"](calls))
    request = {"model": "puppet", "messages": HELLO, "tools": [SHELL, CLOCK]}
    reply = stage.client.chat.completions.create(**request).choices[0].message
    first, second, third = reply.tool_calls
    assert (first.type, first.custom.name, first.custom.input) == ("custom", "shell", 'ls "a"\n')
    assert (second.function.name, third.custom.input) == ("clock", "pwd")

    chunks = stage.client.chat.completions.create(**request, stream=True)
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
    assert [piece.index for piece in pieces if piece.id] == [0, 1, 2]
    inputs = [piece.to_dict()["custom"]["input"] for piece in pieces if piece.function is None]
    assert inputs == ['ls "a"\n', "pwd"]

    stage.will_write(WRITERS["hermes"](calls[2:]))
    history = [*HELLO, reply.to_dict(), {"role": "tool", "tool_call_id": first.id, "content": "b"}]
    chat(stage, history, tools=[SHELL, CLOCK], tool_choice=SHELL)
    assert '{"input": "pwd"}' in stage.puppet.prompt


@pytest.mark.parametrize("is_chat", [True, False])
def test_the_grammar_of_a_custom_tool(stage, is_chat):
    def ask(text, **grammar):
        stage.will_write(WRITERS["hermes"]([("shell", {"input": text})]))
        if is_chat:
            custom = {"name": "shell", "format": {"type": "grammar", "grammar": grammar}}
            body = {
                "model": "puppet",
                "messages": HELLO,
                "tools": [{"type": "custom", "custom": custom}],
            }
            return stage.http.post("/v1/chat/completions", json=body)
        tool = {"type": "custom", "name": "shell", "format": {"type": "grammar", **grammar}}
        body = {"model": "puppet", "input": "Hello", "tools": [tool]}
        return stage.http.post("/v1/responses", json=body)

    listing = {"syntax": "regex", "definition": "ls [a-z]+"}
    assert "x-tokenmill-ignored" not in ask("ls a", **listing).raise_for_status().headers
    assert ask("ls 1", **listing).is_error
    nested = ask("ls 1", syntax="lark", definition='start: "(" start? ")"').raise_for_status()
    assert nested.headers["x-tokenmill-ignored"] == "tools.format"


def test_text_after_a_call_reaches_each_client(stage):
    stage.will_write(WRITERS["hermes"]([("clock", {})]) + "\nSoon.")
    ask = {"max_tokens": 200, "messages": HELLO}
    bodies = {
        "/v1/chat/completions": ask | {"tools": [CLOCK]},
        "/v1/responses": {"input": "Hello", "tools": [{"type": "function", "name": "clock"}]},
        "/v1/messages": ask | {"tools": [{"name": "clock"}]},
        "/api/chat": {"messages": HELLO, "tools": [CLOCK], "stream": False},
    }
    for route, body in bodies.items():
        reply = stage.http.post(route, json=body | {"model": "puppet"}).raise_for_status().json()
        reply.pop("tools", None)
        assert "'Soon.'" in str(reply), route
        assert "'name': 'clock'" in str(reply), route


def test_the_first_form_of_function_calls(stage):
    stage.will_write(WRITERS["hermes"]([("clock", {})]))
    request = {"model": "puppet", "messages": HELLO, "functions": [CLOCK["function"]]}
    create = stage.client.chat.completions.create
    (choice,) = create(**request, function_call={"name": "clock"}).choices
    assert choice.finish_reason == "function_call"
    assert choice.message.function_call.to_dict() == {"name": "clock", "arguments": "{}"}
    with stage.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.function_call == choice.message.function_call
    result = {"role": "function", "name": "clock", "content": "Noon"}
    chat(stage, [*HELLO, choice.message.to_dict(), result], functions=request["functions"])
    assert_in_order(stage.puppet.prompt, "Hello", '"clock"', "tool", "Noon")


def test_values_that_mean_unset(stage):
    unset = {"max_tokens": -1, "stop": [""], "grammar": "", "response_format": {}}
    response = chat(stage, **unset, n=1, best_of=1, stream_options={"include_usage": True})
    assert response.parse().choices[0].message.content == "Done."
    assert response.headers["x-tokenmill-ignored"] == "stream_options"
    assert len({text_of(complete(stage, seed=-1, temperature=100)) for _ in range(2)}) == 2


def test_llama_cpps_forms_of_logit_bias(stage):
    (seven,) = stage.engine("puppet").tokenizer.encode("7", add_special_tokens=False)
    for bias in ([[seven, 1000]], [["7", 100]], {"7 ": 0, str(seven): 100}):
        assert text_of(complete(stage, logit_bias=bias, max_tokens=2)) == "77"
    banned = [[seven, 100], ["7", 100], ["8", 50], [seven, False]]
    assert text_of(complete(stage, logit_bias=banned, max_tokens=2)) == "88"
    with pytest.raises(openai.BadRequestError, match=r"logit_bias\[0\] must be a pair"):
        complete(stage, logit_bias=[[seven]])


def test_a_bad_word_is_never_completed(stage):
    request = {"logit_bias": [["7", 100], ["8", 50]], "max_tokens": 4}
    assert text_of(complete(stage, **request, bad_words=["777"])) == "7787"


def test_reasoning_can_be_left_out(stage):
    stage.will_write("<think>\nHm.</think>\n\nDone.")
    for includes, thoughts in ((True, "Hm."), (False, None)):
        reply = chat(stage, include_reasoning=includes).parse().choices[0].message.to_dict()
        assert (reply.get("reasoning_content"), reply["content"]) == (thoughts, "Done.")


def test_control_tokens_and_the_stop_string_can_be_shown(stage):
    stage.will_write("a<|im_start|>b STOP c")
    request = {"model": "puppet", "stop": "STOP", "max_tokens": 30}
    assert text_of(complete(stage, **request)) == "ab "
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    assert text_of(complete(stage, **request, **shown)) == "a<|im_start|>b STOP"


def test_a_prompt_is_truncated_on_request(stage):
    tokens, greedy = list(range(40, 60)), {"temperature": 0, "echo": True}
    for side, kept in (("left", tokens[-5:]), ("right", tokens[:5])):
        response = complete(stage, tokens, truncate_prompt_tokens=5, truncation_side=side, **greedy)
        assert text_of(response) == text_of(complete(stage, kept, **greedy))
        assert response.headers["x-tokenmill-truncated-tokens"] == "15"
    window = stage.client.models.retrieve("tiny").max_model_len
    long = [{"role": "user", "content": "a b " * window}]
    usage = chat(stage, long, "tiny", truncate_prompt_tokens=-1, max_tokens=3).parse().usage
    assert usage.prompt_tokens == window - 3


def test_a_picture_that_is_left_out_does_not_prevent_truncation(stage, monkeypatch):
    monkeypatch.setattr("tokenmill.text.tokenizer._HUGE_CHARACTERS", 1000)
    tools = [{"function": {"name": "look", "description": "a b " * 4000}}]
    fields = {"tools": tools, "truncate_prompt_tokens": 9, "max_tokens": 1}
    assert chat_with_picture(stage, "tiny", **fields)[1] == 9


def test_vllms_parts_and_template_fields(stage):
    parts = ["One", {"type": "input_text", "text": "two"}]
    chat(stage, [{"role": "user", "content": parts}], tools=[{"function": CLOCK["function"]}])
    assert_in_order(stage.puppet.prompt, "clock", "One\ntwo")


def test_the_generation_prompt_can_be_left_out(stage):
    opened, closed = (chat(stage, model="tiny", add_generation_prompt=on) for on in (True, False))
    assert closed.parse().usage.prompt_tokens < opened.parse().usage.prompt_tokens


def test_a_schema_beside_its_type(stage):
    format = {"type": "json_schema", "schema": {"const": 7}}
    assert text_of(complete(stage, response_format=format)) == "7"
