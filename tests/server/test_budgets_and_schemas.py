"""Each dialect's way to a thinking budget, and to a schema that cannot be enforced in full."""

import httpx
import pytest

from tests.support.checkpoints import HELLO
from tests.support.tool_templates import WRITERS

pytestmark = pytest.mark.slow

THOUGHTS = {"model": "puppet", "messages": HELLO, "max_tokens": 60}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
PARAMETERS = {"type": "object", "properties": {"offset": UNIQUE, "limit": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", {"thinking_token_budget": 2}),
        ("/v1/chat/completions", {"reasoning_budget_tokens": 2}),
        ("/v1/chat/completions", {"thinking_budget_tokens": 2}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 2}}),
    ],
)
def test_a_budget_ends_the_thoughts(theatre, route, fields):
    # Each of these characters is a token. A model that wants a third is interrupted.
    for thoughts, fits in (("~^", True), ("~^~", False)):
        opened = {"chat_template_kwargs": {"opens": True}}
        theatre.will_write(f"{thoughts}</think>Yes")
        reply = httpx.post(theatre.url + route, json=THOUGHTS | opened | fields)
        assert (reply.is_success and '"Yes"' in reply.text) == fits
        assert "x-tokenmill-ignored" not in reply.headers


def test_ollamas_format_is_enforced_as_far_as_it_can_be(theatre):
    body = {"model": "puppet", "messages": HELLO, "format": UNIQUE, "stream": False}
    theatre.will_write("[1, 2]")
    assert httpx.post(f"{theatre.url}/api/chat", json=body).json()["message"]["content"] == "[1, 2]"
    theatre.will_write('["a"]')
    assert httpx.post(f"{theatre.url}/api/chat", json=body).is_error


def test_only_a_strict_tool_is_refused(theatre):
    def ask(**strictness):
        tool = {"type": "function", "name": "read", "parameters": PARAMETERS, **strictness}
        body = {"model": "puppet", "input": "Hello", "tools": [tool]}
        return httpx.post(f"{theatre.url}/v1/responses", json=body)

    theatre.will_write(WRITERS["hermes"]([("read", {"limit": 2, "offset": [1]})]))
    assert ask().json()["output"][0]["arguments"] == '{"limit": 2, "offset": [1]}'
    assert "keyword 'uniqueItems'" in ask(strict=True).json()["error"]["message"]
