import pytest

from tests.support.checkpoints import HELLO
from tests.support.tokenizers import CHATML, byte_level
from tests.support.tool_templates import TOOLS, template_for
from tokenmill.api.openai.to_request import to_chat
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.sandbox import SandboxedTemplate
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


def encode(sources, messages, tools):
    chat = to_chat(messages, {"tools": tools})
    return ChatTemplate(sources, {}, TOKENIZER).encode(chat.messages, {}, chat.tools)


def render(source, messages, tools=TOOLS, **others):
    tokens = encode({"default": source, **others}, messages, tools)
    return TOKENIZER.decode(tokens, skip_special_tokens=False)


def test_a_template_without_tools_gets_the_generic_prompt():
    messages = [{"role": "system", "content": "Be brief."}, *history('{"city": "Oslo"}', "{}")]
    text = render(CHATML, messages)
    assert "Be brief.\n\nYou can call these tools" in text
    assert "The weather in a city." in text
    assert 'I look.\n<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}, {' in text
    assert "user\nThe tool weather returned: result 0\nThe tool weather returned: result 1" in text
    assert "Oslo" in render(CHATML, messages, tools=())


def test_a_format_that_only_the_system_text_names_is_used():
    """SmolLM3's template lists tools and asks for Hermes' format, but shows no earlier calls."""
    text = render("{{ tools | tojson }} Call within <tool_call> tags.\n" + CHATML, history("{}"))
    assert "You can call these tools" not in text
    assert 'I look.\n<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>' in text


@pytest.mark.parametrize(
    ("opening", "ending", "is_shown"),
    [
        ("Use <think> and </think>.", "", True),
        ("Use <think> and </think>.", "<think></think>", False),
        ("This model does not think.", "", False),
    ],
)
def test_thoughts_precede_their_calls_where_the_content_is_their_place(opening, ending, is_shown):
    """As in SmolLM3's template, which has no field for them."""
    source = opening + "{{ tools | tojson }} Call within <tool_call> tags.\n" + CHATML
    source += "{% if add_generation_prompt %}" + ending + "{% endif %}"
    messages = [*HELLO, {"role": "assistant", "content": "Hi.", "reasoning": "Old"}, *history("{}")]
    messages[-2]["reasoning_content"] = "Hm"
    text = render(source, messages)
    assert "Old" not in text
    thoughts = "<think>\nHm\n</think>\n" if is_shown else ""
    assert f"assistant\n{thoughts}I look.\n<tool_call>" in text


def test_a_template_that_writes_ids_for_names_gets_named_ids():
    """As Kimi K2's own does."""
    source = template_for("mistral_args").replace("f.name", "c.id")
    text = render(source, history("{}"))
    assert "[TOOL_CALLS]functions.weather:0[ARGS]{}" in text
    assert "tool:functions.weather:0result 0" in text


def test_a_template_that_changes_its_messages_gets_them_afresh():
    template, messages = SandboxedTemplate("{{ messages.pop(0) }}"), [1, 2]
    assert [template.render({"messages": messages}) for _ in range(2)] == ["1", "1"]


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
        tokens = encode({"default": source}, messages, tools)
        return [token for token in tokens if token in TOKENIZER.control_tokens]

    assert controls("<|im_end|>") == controls("plain")
