import json
from functools import cache

import pytest

from tests.support.replies import Record, parse
from tests.support.tokenizers import byte_level
from tests.support.tool_templates import CALLS, CLOCK, WEATHER, WRITERS, template_for
from tokenmill import GenerationError
from tokenmill.contracts.reply_form import ReplyForm, Tool
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.reply_parser import ReplyParser
from tokenmill.text.tokenizer import Tokenizer

TOOLS = (Tool("weather", WEATHER["function"]["parameters"]), Tool(CLOCK["function"]["name"], {}))


def parse_at_every_cut(form, text):
    whole = parse(form, [text])
    assert parse(form, text) == whole
    for cut in range(len(text)):
        assert parse(form, [text[:cut], text[cut:]]) == whole
    return whole


@cache
def derived(format):
    tokenizer = Tokenizer(byte_level())
    return ChatTemplate(
        {"default": template_for(format)}, {}, tokenizer, end_tokens=[2]
    ).call_format


def form_of(format, tools=TOOLS):
    return ReplyForm("optional", (derived(format),), tools, calls_follow_text=True)


@pytest.mark.parametrize("format", WRITERS)
def test_reasoning_text_and_calls(format):
    preface = "I will look <to it.\n" if derived(format).starts_after_text else ""
    text = f"<think>\nUse <tool_call>?\n\nYes.\n</think>\n\n{preface}{WRITERS[format](CALLS)}"
    thoughts, content, calls = parse_at_every_cut(form_of(format), text)
    assert (thoughts, content) == ("Use <tool_call>?\n\nYes.", preface.rstrip())
    assert [(name, json.loads(arguments)) for name, arguments in calls] == CALLS


@pytest.mark.parametrize("format", WRITERS)
def test_a_reply_that_ends_anywhere_gives_the_start_of_its_calls(format):
    text = WRITERS[format](CALLS)
    _, _, finished = parse(form_of(format), [text])
    for length in range(len(text)):
        result = parse(form_of(format), [text[:length]])
        assert parse(form_of(format), text[:length]) == result
        for (name, arguments), (full_name, full) in zip(result[2], finished, strict=False):
            assert (name, arguments) == (full_name, full[: len(arguments)])


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize(
    "text", ["\n a <tool_ \n", '{"name": "weather", "x": 1}', "[weather", "[1, 2]", "<thin", ""]
)
def test_text_that_only_looks_like_a_call_is_content(format, text):
    assert parse_at_every_cut(form_of(format), text) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("open", "a\n</think>\n\n\nb", ("a", "\nb")),
        ("open", "never closed </thi", ("never closed </thi", "")),
        ("optional", "\n<think>a</think>b<think>", ("a", "b<think>")),
        ("optional", "a <think>b</think>", ("", "a <think>b</think>")),
        ("off", "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_thinking(thinking, text, expected):
    assert parse_at_every_cut(ReplyForm(thinking), text)[:2] == expected


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "7", 7),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "true", "true"),
        ({"type": ["string", "number"]}, "NaN", "NaN"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
    ],
)
def test_untyped_text_is_converted_by_the_schema(schema, text, expected):
    form = form_of("qwen_xml", (Tool("f", {"properties": {"a": schema}}),))
    _, _, [(_, arguments)] = parse_at_every_cut(form, WRITERS["qwen_xml"]([("f", {"a": text})]))
    assert json.loads(arguments) == {"a": expected}


def test_a_malformed_call_is_an_error_and_not_a_call():
    with pytest.raises(GenerationError, match="malformed tool call"):
        parse(form_of("hermes"), ["<tool_call>weather now"])


@pytest.mark.parametrize(("ending", "kept"), [("</think>", 0), ("b", 500), ("", 500)])
def test_a_run_of_blank_lines_is_not_searched_again_with_each(ending, kept):
    record = Record()
    parser = ReplyParser(ReplyForm("open"), record)
    for piece in "a" + "\n" * 500:
        parser.add(piece)
    assert (record.thoughts, parser._scanner.text) == ("a", "")
    parser.add(ending)
    parser.finish()
    assert record.thoughts.rstrip("b") == "a" + "\n" * kept
