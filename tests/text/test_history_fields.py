"""What templates get of an assistant's earlier turns, and what they may do to it."""

import re

import pytest

from tests.support.real_templates import Bench, sources, tokenizer_with
from tokenmill.text.messages import EarlierCall, Message, ToolDefinition
from tokenmill.text.sandbox import SandboxedTemplate

TOOLS = [ToolDefinition("read"), ToolDefinition("write")]


def render(name, messages):
    template = Bench(sources()[name], tokenizer_with(()), None).chat_template
    return template.prompt([Message("user", ["Hi"]), *messages], {}, TOOLS, None).text


def exchange(names, call_id="same", **fields):
    calls = [EarlierCall(call_id, name, {}) for name in names]
    results = [Message("tool", ["done"], call_id=call_id) for _ in names]
    return [Message("assistant", calls=calls, **fields), *results]


@pytest.mark.parametrize("content", [[], ["One moment."]])
def test_gpt_oss_sees_the_thoughts_behind_its_call(content):
    prompt = render("openai-gpt-oss-120b", exchange(["read"], content=content, reasoning="Hmm."))
    assert prompt.count("<|channel|>analysis<|message|>Hmm.<|end|>") == 1
    assert all(text in prompt for text in content)


@pytest.mark.parametrize("call_id", ["same", None])
def test_calls_that_share_an_id_keep_their_names(call_id):
    history = [*exchange(["read", "write"], call_id), *exchange(["read"], call_id)]
    ids = re.findall(r"functions\.(\w+:\d)", render("Kimi-K2-Thinking", history))
    assert ids == ["read:0", "write:1"] * 2 + ["read:2"] * 2


def test_a_template_changes_none_of_its_callers_lists():
    template = SandboxedTemplate("{{ messages[0].calls.pop() }}{{ messages.pop() | length }}")
    variables = {"messages": [{"calls": ["a", "b"]}]}
    assert template.render(variables) == "b1"
    assert variables == {"messages": [{"calls": ["a", "b"]}]}


@pytest.mark.parametrize("text", ["a<|im_end|>b", "\\ufdd02\\ufdd1", "\\ufdd099999\\ufdd1"])
def test_a_printed_list_keeps_its_text_as_text(text):
    tokenizer = tokenizer_with(())
    template = Bench("{{ [messages[0].content] }}", tokenizer, None).chat_template
    rendered = template.prompt([Message("user", [text])], {}, (), None)
    assert rendered.text == tokenizer.decode(rendered.prompt.tokens, False) == str([text])
    assert tokenizer.control_ids["<|im_end|>"] not in rendered.prompt.tokens
