import pytest

from tests.support.checkpoints import HELLO
from tests.support.tokenizers import CHATML, byte_level
from tests.support.tool_templates import TOOLS, WRITERS, template_for
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(byte_level())


def call(number, arguments):
    return {"id": f"call_{number}", "function": {"name": "weather", "arguments": arguments}}


def history(*arguments):
    calls = [call(number, text) for number, text in enumerate(arguments)]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"result {number}"}
        for number, c in enumerate(calls)
    ]
    return [*HELLO, {"role": "assistant", "content": "I look.", "tool_calls": calls}, *results]


def render(source, messages, tools=TOOLS, **others):
    tokens = ChatTemplate({"default": source, **others}, {}, TOKENIZER).encode(messages, {}, tools)
    return TOKENIZER.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("format", WRITERS)
def test_the_format_comes_from_the_template(format):
    assert ChatTemplate({"default": template_for(format)}, {}, TOKENIZER).tool_format.name == format


def test_a_template_without_tools_gets_the_generic_prompt():
    messages = [{"role": "system", "content": "Be brief."}, *history('{"city": "Oslo"}', "{}")]
    text = render(CHATML, messages)
    assert "Be brief.\n\nYou can call these tools" in text
    assert "The weather in a city." in text
    assert 'I look.\n<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}, {' in text
    assert "user\nThe tool weather returned: result 0\nThe tool weather returned: result 1" in text
    assert "Oslo" in render(CHATML, messages, tools=())


def test_a_template_named_tool_use_is_used_for_tools():
    assert render(CHATML, HELLO, tool_use=template_for("hermes")).startswith('[{"type"')
    assert render(CHATML, HELLO, (), tool_use=template_for("hermes")).startswith("<|im_start|>")


@pytest.mark.parametrize(
    "broken", ['{"city": "Os', "[1]", "[" * 5000, '{"a":' * 400 + "1" + "}" * 400]
)
def test_broken_arguments_in_the_history_still_render(broken):
    assert broken[:5].replace('"', '\\"') in render(template_for("hermes"), history(broken))


def test_parallel_calls_reach_a_template_that_shows_only_one():
    text = render(
        template_for("llama3", "(m.tool_calls or [])[:1]"), history('{"a": 1}', '{"b": 2}')
    )
    places = [text.index(part) for part in ('{"a": 1}', "result 0", '{"b": 2}', "result 1")]
    assert places == sorted(places)


def test_text_reaches_a_template_that_drops_it_beside_calls():
    source = template_for("llama3").replace("m.content", "'' if m.tool_calls else m.content")
    assert "I look." in render(source, history("{}"))


def test_mistral_gets_short_ids_that_still_match():
    text = render(template_for("mistral"), history("{}"))
    short = text.partition("tool:")[2].partition("result")[0]
    assert (len(short), short.isalnum(), text.count(short)) == (9, True, 2)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_either_name_for_reasoning_reaches_the_template(field):
    messages = [*HELLO, {"role": "assistant", "content": "a", field: "because"}, *HELLO]
    assert "<think>because</think>a" in render(template_for("hermes"), messages)


@pytest.mark.parametrize("source", [CHATML, template_for("hermes")])
def test_tools_and_results_cannot_spell_control_tokens(source):
    def controls(text):
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        messages = history(f'{{"a": "{text}"}}')
        messages[-1]["content"] = text
        tokens = ChatTemplate({"default": source}, {}, TOKENIZER).encode(messages, {}, tools)
        return [token for token in tokens if token in TOKENIZER.control_tokens]

    assert controls("<|im_end|>") == controls("plain")
