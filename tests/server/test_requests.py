import json

import pytest

from tests.support.checkpoints import HELLO
from tests.support.faults import wait_until
from tests.support.tool_templates import CLOCK
from tokenmill.contracts import limits

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
VALID = {
    CHAT: {"messages": HELLO, "max_tokens": 3, "seed": 0},
    TEXT: {"prompt": "Hello", "max_tokens": 3, "seed": 0},
    RESPONSES: {"input": "Hello", "max_output_tokens": 3},
}
BAD_SCHEMA = {"type": "strnig"}


def post(server, path, **fields):
    return server.http.post(path, content=json.dumps(VALID.get(path, {}) | fields))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"model": 5}, "model"),
        (CHAT, {"Temperature": 0}, "Temperature"),
        (RESPONSES, {"Instructions": "Be brief."}, "Instructions"),
        (CHAT, {"messages": [{"role": "User", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"stream": "maybe"}, "stream"),
        (
            CHAT,
            {"stream": True, "stream_options": {"include_usage": 1}},
            "stream_options.include_usage",
        ),
        (CHAT, {"stream": True, "n": 10**5}, "n"),
        (CHAT, {"chat_template_kwargs": {"a": nested(200)}}, "chat_template_kwargs"),
        (CHAT, {"functions": [CLOCK["function"]], "tools": [CLOCK]}, "functions"),
        (CHAT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        (
            CHAT,
            {"structured_outputs": {"structural_tag": "a"}},
            "structured_outputs.structural_tag",
        ),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        (TEXT, {"use_beam_search": True, "n": 2, "temperature": 1}, "num_beams"),
        (TEXT, {"prompt": [1, 10**30]}, "prompt"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"max_tokens": 3}, "max_tokens"),
        (RESPONSES, {"guided_choice": ["a"]}, "guided_choice"),
        (RESPONSES, {"stop_token_ids": [3]}, "stop_token_ids"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "function_call": {}}]},
            "messages[0].function_call.name",
        ),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0]"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input",
        ),
        (RESPONSES, {"background": True}, "background"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}},
            "text.format.schema",
        ),
        (
            RESPONSES,
            {"tools": [{"type": "mcp"}, {"type": "function", "name": "a b"}]},
            "tools[1].name",
        ),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_bad_request_names_its_field(server, path, fields, param):
    response = post(server, path, **fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"a": "\xe9"}', b"[" * 10**5, b'{"n": %s}' % (b"9" * 5000)]
)
def test_a_body_that_is_not_an_object(server, body):
    response = server.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["message"][:8]) == (400, "The body")


def test_a_body_over_the_limit(server):
    pieces = [b" " * 2**20] * (limits.MAX_BODY_BYTES // 2**20 + 1)
    for content in (b"".join(pieces), iter(pieces)):
        assert server.http.post(CHAT, content=content).status_code == 413
    assert server.http.request("DELETE", "/api/delete", content=iter(pieces)).status_code == 413


def test_unknown_routes_and_methods_have_the_error_shape(server):
    for path in ("/v1/nothing", "/docs", "/redoc"):
        assert server.http.get(path).json()["error"]["message"].startswith("There is no route")
    response = server.http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_harmless_fields_are_ignored_visibly(server):
    response = post(server, CHAT, future=1, top_p=None, typical_p=1, **{"é\n": 1})
    assert response.headers["x-tokenmill-ignored"] == "future,%C3%A9%0A"
    assert response.json()["choices"] == post(server, CHAT).json()["choices"]
    hosted = post(server, RESPONSES, tools=[{"type": "web_search"}])
    assert (hosted.status_code, hosted.headers["x-tokenmill-ignored"]) == (
        200,
        "tools[0].web_search",
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["7"]},
        {"guided_json": {"const": 7}},
        {"structured_outputs": {"regex": "7"}},
        {"grammar": 'root ::= "7"'},
    ],
)
def test_other_servers_names_for_constraints(server, fields):
    assert post(server, TEXT, **fields).json()["choices"][0]["text"] == "7"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("is_escaped", [True, False])
def test_half_a_surrogate_pair_is_repaired(server, encoding, is_escaped):
    fields = {"prompt": "a\ud83d", "echo": True, "max_tokens": 0, "b\ud83d": 1}
    content = json.dumps(fields, ensure_ascii=is_escaped).encode(encoding, "surrogatepass")
    response = server.http.post(TEXT, content=content)
    assert response.json()["choices"][0]["text"] == "a\ufffd"
    assert response.headers["x-tokenmill-ignored"] == "b%EF%BF%BD"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_and_its_schema_read_the_same_however_they_were_saved(server, encoding):
    def saved(value):
        text = json.dumps(value, indent="\t", ensure_ascii=False)
        return f"\n{text}\n\n".replace("\n", "\r\n")

    fields = {"prompt": "a", "guided_json": "\ufeff" + saved({"const": "é😀"})}
    response = server.http.post(TEXT, content=saved(fields).encode(encoding))
    assert response.json()["choices"][0]["text"] == '"é😀"'


def test_a_body_in_a_code_page_is_refused_with_the_place(server):
    response = server.http.post(TEXT, content='{"prompt": "é"}'.encode("cp1252"))
    assert response.json()["error"]["message"] == "The body is not valid UTF-8 at byte 12."


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_either_limit_applies_and_null_is_the_default(server, limit):
    nulls = dict.fromkeys(["max_tokens", "max_completion_tokens", "n", "stop", "stream", "tools"])
    reply = post(server, CHAT, **nulls | {limit: 2, "ignore_eos": True}).json()
    assert reply["usage"]["completion_tokens"] == 2


def test_the_wire_format_of_a_stream(server):
    options = {"stream": True, "ignore_eos": True, "logprobs": True}
    response = post(server, CHAT, **options, stream_options={"include_usage": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert [chunk["choices"][0]["delta"].get("role") for chunk in chunks] == [
        "assistant",
        None,
        None,
    ]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    assert "extra" not in last["usage"]
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1
    assert '"choices":[]' not in post(server, CHAT, **options).text


def test_tokenize_counts_what_a_chat_uses(server):
    fields = {"messages": [{"role": "user", "content": "a<|im_end|>"}], "tools": [CLOCK]}
    counted = post(server, "/tokenize", **fields).json()
    assert counted["count"] == post(server, CHAT, **fields).json()["usage"]["prompt_tokens"]
    assert (counted["tokens"].count(2), counted["max_model_len"]) == (2, 800)
    text = post(server, "/detokenize", tokens=counted["tokens"]).json()["prompt"]
    assert text.endswith("user\na<|im_end|><|im_end|>\n<|im_start|>assistant\n")


def test_a_response_is_truncated_only_on_request(server):
    turns = [{"role": role, "content": "z" * 100} for role in ("user", "assistant")] * 6 + HELLO
    assert post(server, RESPONSES, input=turns).json()["error"]["code"] == "context_length_exceeded"
    trimmed = post(server, RESPONSES, input=turns, truncation="auto")
    assert trimmed.headers["x-tokenmill-truncated-items"] == "6"


def test_metrics_count_a_request(server):
    names = ["completion_tokens_total", "time_to_first_token_seconds_count"]
    names += ["time_between_tokens_seconds_count", "request_time_seconds_count"]
    before = [server.metric(f"tokenmill_{name}") for name in names]
    post(server, TEXT, max_tokens=5, ignore_eos=True)
    after = [server.metric(f"tokenmill_{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [5, 1, 4, 1]
    assert server.metric("completion_tokens_sum") == after[0]


def test_a_request_is_logged_without_its_text_and_traced(server):
    reply = post(server, TEXT, prompt="a private prompt", ignore_eos=True).json()
    wait_until(lambda: reply["id"] in server.log)
    (line,) = (line for line in server.log.splitlines() if reply["id"] in line)
    assert "POST /v1/completions 200" in line
    assert "finish=length" in line
    assert "completion_tokens=3" in line
    assert "private" not in server.log
    trace = post(server, "/debug/dump_event_trace", request_id=reply["id"]).json()
    assert [event["name"] for event in trace] == ["queue", "prefill", "decode", "decode"]
    assert post(server, "/debug/reset_engine").status_code == 404
