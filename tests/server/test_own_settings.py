"""A model's system prompt, opening turns, template and reasoning effort, through every dialect."""

import pytest

from tests.support.puppet import Puppet
from tests.support.servers import server_in_thread

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[{{ reasoning_effort }},{{ enable_thinking }}]{% endif %}"
)
EXAMPLES = [{"role": "user", "content": "Gold?"}, {"role": "assistant", "content": "Arr."}]
HI = [{"role": "user", "content": "Hi"}]
OWN = [{"role": "system", "content": "Own."}, *HI]


def prompt(system="Pirate.", effort="low,True"):
    return f"[system]{system}[user]Gold?[assistant]Arr.[user]Hi[{effort}]"


@pytest.fixture(scope="module")
def server(tiny):
    common = {"model": str(tiny), "chat_template": TEMPLATE, "preload": True}
    common["engine"] = {"speculative_mode": "disable", "verbose": False}
    entries = [
        {"name": "pirate", "system": "Pirate.", "messages": EXAMPLES, "reasoning_effort": "low"},
        {"name": "quick", "reasoning_effort": "none"},
    ]
    with server_in_thread([common | entry for entry in entries]) as server:
        server.puppets = {name: Puppet(server.engine(name)) for name in ("pirate", "quick")}
        yield server


def post(server, route, model="pirate", **body):
    usual = {"/v1/messages": {"max_tokens": 4}, "/api/chat": {"stream": False}}
    usual["/api/generate"] = {"stream": False}
    response = server.http.post(route, json={"model": model, **usual.get(route, {}), **body})
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    ("route", "plain", "with_system", "without_thoughts"),
    [
        ("/v1/chat/completions", {"messages": HI}, {"messages": OWN}, {"reasoning_effort": "none"}),
        (
            "/v1/responses",
            {"input": "Hi"},
            {"instructions": "Own."},
            {"reasoning": {"effort": "none"}},
        ),
        ("/v1/messages", {"messages": HI}, {"system": "Own."}, {"thinking": {"type": "disabled"}}),
        ("/api/chat", {"messages": HI}, {"messages": OWN}, {"think": False}),
        ("/api/generate", {"prompt": "Hi"}, {"system": "Own."}, {"think": False}),
    ],
)
def test_a_dialect_gets_the_settings_and_may_override_them(
    server, route, plain, with_system, without_thoughts
):
    puppet = server.puppets["pirate"]
    post(server, route, **plain)
    assert puppet.prompt == prompt()
    post(server, route, **plain | with_system)
    assert puppet.prompt == prompt("Own.")
    post(server, route, **plain | without_thoughts)
    assert puppet.prompt in (prompt(effort="none,False"), prompt(effort=",False"))


def test_llm_inferences_route_gets_them(server):
    post(server, "/api/v1/default/pirate/run/predict", prompt={"prompt": "Hi"})
    assert server.puppets["pirate"].prompt == prompt()


def test_counts_and_previews_include_them_and_plain_completions_do_not(server):
    usage = post(server, "/v1/chat/completions", messages=HI)["usage"]
    assert post(server, "/apply-template", messages=HI)["prompt"] == prompt()
    assert post(server, "/tokenize", messages=HI)["count"] == usage["prompt_tokens"]
    counted = post(server, "/v1/messages/count_tokens", messages=HI)
    assert counted["input_tokens"] == usage["prompt_tokens"]
    post(server, "/v1/completions", prompt="Hi")
    assert server.puppets["pirate"].prompt == "Hi"


def test_ollamas_context_holds_the_opening_turns_once(server):
    context = post(server, "/api/generate", prompt="Hi")["context"]
    post(server, "/api/generate", prompt="Again", context=context)
    assert server.puppets["pirate"].prompt.count("Gold?") == 1


@pytest.mark.parametrize(
    ("model", "variables", "ending"),
    [
        ("pirate", {"enable_thinking": True}, "[low,True]"),
        ("pirate", {"reasoning_effort": "high"}, "[high,]"),
        ("quick", {}, "[none,False]"),
        ("quick", {"enable_thinking": True}, "[,True]"),
        ("quick", {"reasoning_effort": "high"}, "[high,]"),
    ],
)
def test_the_default_effort_never_contradicts_a_request(server, model, variables, ending):
    shown = post(server, "/apply-template", model, messages=HI, chat_template_kwargs=variables)
    assert shown["prompt"].endswith(ending)


def test_an_empty_system_message_asks_for_no_system_prompt(server):
    messages = [{"role": "system", "content": ""}, *HI]
    assert post(server, "/apply-template", messages=messages)["prompt"] == prompt("")
