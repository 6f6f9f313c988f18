"""What each of llama.cpp's templates renders for a turn passes its grammar and parses back."""

import re
from dataclasses import replace
from functools import cache

import pytest

from tests.support.real_templates import END_TOKENS, Bench, compiler_for, sources, tokenizer_with
from tests.support.replies import parse
from tests.support.tool_templates import CLOCK
from tokenmill.api.openai.to_request import to_chat
from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.request import JsonSchema
from tokenmill.text.marker_patterns import shared_start
from tokenmill.text.thinking import thinking_after
from tokenmill.text.tool_formats.known import write_calls

SOURCES = sources()
PROPERTIES = {
    "path": {"type": "string", "description": "A file."},
    "code": {"type": "string", "minLength": 2, "description": "Its text."},
    "mode": {"type": "string", "enum": ["add", "add_all"], "description": "How."},
    "offset": {"type": "integer", "minimum": -5, "description": "From where."},
    "scale": {"type": "number", "description": "By how much."},
    "force": {"type": "boolean", "description": "Whether to ask."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels."},
    "extra": {"type": "object", "additionalProperties": {}, "description": "Anything."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
NO_PARAMETERS = {"type": "object", "properties": {}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
    for name, schema in (("edit", PARAMETERS), ("edit_time", NO_PARAMETERS))
]
# The keys are out of the schema's order.
FLAT = {"force": True, "offset": -3, "code": "if a < b:\n  北京", "path": "12", "mode": "add"}
NESTED = {"tags": ["a]", "b, c"], "scale": 0.5, "extra": {"k": [1, False]}, "path": "a/b.py"}
CALLS = [("edit", FLAT), ("edit_time", {}), ("edit", NESTED)]
QUESTION, TEXT, THOUGHTS = "Please help", "I will look.", "First I think.\n\nThen I act."

NO_ROUND_TRIP = {
    "MiniMax-M3": "lists and objects are nested tags, where the grammar asks for JSON",
}
# These list tools, but leave calls to the content. The replies follow the makers' model cards.
CALLS_IN_CONTENT = {
    "LFM2-8B-A1B": '<|tool_call_start|>[edit(path="a", force=True)]<|tool_call_end|>',
    "LFM2.5-Instruct": '<|tool_call_start|>[edit(path="a", force=True)]<|tool_call_end|>',
    "ibm-granite-granite-3.3-2B-Instruct": (
        '<|tool_call|>[{"name": "edit", "arguments": {"path": "a", "force": true}}]'
    ),
}
WITH_TOOLS = [name for name, source in SOURCES.items() if re.search("tools|tool_calls", source)]
# What templates write ahead of a reply although their prompt has it too.
REPEATED_HEADER = r"^\s*(<\|CHATBOT_TOKEN\|>|<SPECIAL_11>Assistant)"
CONTROL = (
    r"<[|｜][^\s<>]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜|\]<\]minimax\[>\[|</?think>|</?tool_call>"
)
PASSED = set()
"""Many templates render the same text in the same format, which is checked once."""


@cache
def vocabulary(has_controls):
    controls = re.findall(CONTROL, "".join(SOURCES.values())) if has_controls else []
    tokenizer = tokenizer_with(c for c in controls if "DSML" not in c or c == "｜DSML｜")
    return tokenizer, compiler_for(tokenizer)


def bench_of(name, has_controls=True):
    return _bench(name, has_controls)


@cache
def _bench(name, has_controls):
    bench = Bench(SOURCES[name], *vocabulary(has_controls))
    if not has_controls:  # Compiling a template is most of these tests' time.
        bench.chat_template._compiled = bench_of(name).chat_template._compiled
    return bench


@cache
def written(name, thoughts, text, first, last):
    """How the template's prompt leaves thinking, and what the model would write after it."""
    turn = {"role": "assistant", "content": text}
    if thoughts:
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking", "tool_plan"), thoughts)
    for number, (tool, arguments) in enumerate(CALLS[first:last]):
        call = {"id": f"abcdefgh{number}", "function": {"name": tool, "arguments": arguments}}
        turn.setdefault("tool_calls", []).append(call | {"type": "function"})
    template = bench_of(name).chat_template

    def render(*turns):
        switches = dict.fromkeys(("enable_thinking", "thinking"), bool(thoughts))
        switches["add_generation_prompt"] = not turns
        turns = [{"role": "user", "content": QUESTION}, *turns]
        return template._render(turns, TOOLS, switches).rpartition(QUESTION)[2]

    try:
        whole = render(turn)
    except BadRequestError:
        return "off", ""
    prompt = shared_start(whole, render())
    reply = re.sub(REPEATED_HEADER, "", whole[len(prompt) :])
    ends = "|".join(map(re.escape, [*END_TOKENS, "<|START_OF_TURN_TOKEN|>"]))
    if thoughts and thinking_after(render(), template.reasoning) == "open":
        prompt = render()  # Apriel opens thoughts only in a prompt.
    thinking = thinking_after(prompt, template.reasoning)
    if not thoughts and template.reasoning.close not in reply and thinking == "open":
        thinking = "off"  # Nemotron takes a last turn for the start of thoughts.
    return thinking, re.split(ends, reply)[0]


def round_trip(name, thoughts, text, first=0, last=0, **options):
    """Returns the parts that the template shows, all of which must come back."""
    thinking, reply = written(name, thoughts, text, first, last)
    calls = [call for call in CALLS[first:last] if "edit" in reply]
    calls = calls if "edit_time" in reply else calls[:1]
    shown = (thoughts * (thoughts in reply), text * (text in reply), calls)
    if "<|channel|>analysis<|message|>" + TEXT in reply:  # gpt-oss files this text as thoughts.
        shown = (text, "", calls)
    template = bench_of(name).chat_template
    case = (template.reasoning, template.answer, template.call_format, thinking, reply, *options)
    if any(shown) and case not in PASSED:
        # The longest turns are also read by a model whose markers are plain text.
        for has_controls in (True, False) if len(calls) > 1 or (thoughts and text) else (True,):
            bench = bench_of(name, has_controls)
            form = bench.form(thinking, TOOLS, **options)
            assert bench.read(form, reply) == shown, reply
            assert bench.allows(form, reply), reply
        PASSED.add(case)
    return shown


def known_failures(names):
    marks = {
        name: pytest.mark.xfail(reason=why, strict=True) for name, why in NO_ROUND_TRIP.items()
    }
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


@pytest.mark.parametrize("name", known_failures(n for n in WITH_TOOLS if n not in CALLS_IN_CONTENT))
def test_calls_come_back(name):
    assert round_trip(name, "", "", 0, 1)[2] == CALLS[:1]
    assert round_trip(name, "", "", 2, 3, tool_choice="required")[2] == CALLS[2:]
    assert round_trip(name, "", TEXT)[1] == TEXT
    round_trip(name, "", TEXT, 0, 3)


@pytest.mark.parametrize("name", [n for n in SOURCES if "ASR" not in n])
def test_thoughts_come_back(name):
    """Qwen3-ASR is left out: it keeps a transcript's language in the field for reasoning."""
    for text, last in ((TEXT, 0), ("", 1)):
        if THOUGHTS in written(name, THOUGHTS, text, 0, last)[1]:
            assert round_trip(name, THOUGHTS, text, 0, last)[0] == THOUGHTS


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in SOURCES if n not in NO_ROUND_TRIP])
def test_a_reply_parses_alike_wherever_it_is_cut(name):
    """The tests above check what the whole reply gives."""
    bench = bench_of(name)
    turns = [("", "", 0, 1), ("", "", 2, 3), ("", TEXT, 0, 0), ("", TEXT, 0, 3)]
    for turn in (*turns, (THOUGHTS, TEXT, 0, 0), (THOUGHTS, "", 0, 1)):
        thinking, reply = written(name, *turn)
        form = replace(bench.form(thinking, TOOLS), grammar=None)
        if (case := (repr(form), reply)) not in PASSED:
            bench.read(form, reply, at_every_cut=True)
            PASSED.add(case)


@pytest.mark.slow
@pytest.mark.parametrize("has_controls", [True, False])
@pytest.mark.parametrize("name", [n for n in WITH_TOOLS if n not in NO_ROUND_TRIP])
def test_text_and_further_calls_may_follow_calls(name, has_controls):
    bench = bench_of(name, has_controls)
    form, format = bench.form("off", TOOLS), bench.chat_template.call_format
    if (case := (repr(replace(form, grammar=None)), has_controls)) in PASSED:
        return
    arguments = {"name": "edit", "arguments": {"path": "a"}}
    call = write_calls(format, [arguments])
    reply, count = f"{call}\nAs asked.", 1
    if format.starts_after_text:
        later = replace(format, starts=format.starts_after_text)
        assert not bench.allows(form, reply + write_calls(later, [arguments | {"name": "erase"}]))
        reply, count = reply + write_calls(later, [arguments]), 2
    if format.separators and not format.ends_reply:
        assert bench.allows(form, reply)
        assert bench.read(form, reply) == ("", "As asked.", EDIT * count)
        assert bench.allows(form, write_calls(format, [arguments] * 2))
        assert not bench.allows(form, write_calls(format, [arguments, arguments | {"name": "x"}]))
    else:
        assert not bench.allows(form, reply)
    PASSED.add(case)


def test_enough_templates_are_covered():
    assert len(WITH_TOOLS) - len(NO_ROUND_TRIP) - len(CALLS_IN_CONTENT) >= 64
    turns = ((TEXT, 0, 0), ("", 0, 1))
    thinkers = [n for n in SOURCES if any(THOUGHTS in written(n, THOUGHTS, *t)[1] for t in turns)]
    assert len(thinkers) >= 39


def prompt_of(name, messages, continues=False, tools=TOOLS):
    bench, chat = bench_of(name), to_chat(messages, {"tools": tools})
    made = bench.chat_template.prompt(chat.messages, {}, chat.tools, None, continues)
    return made.thinking, made.prompt.tokens, bench.tokenizer.decode(made.prompt.tokens, False)


HISTORY = [
    {"role": "user", "content": QUESTION},
    {
        "role": "assistant",
        "content": TEXT,
        "tool_calls": [
            {"id": f"call_{path}", "function": {"name": "edit", "arguments": {"path": path}}}
            for path in ("one.py", "two.py")
        ],
    },
    {"role": "tool", "tool_call_id": "call_one.py", "content": "First result"},
    {"role": "tool", "tool_call_id": "call_two.py", "content": "Second result"},
]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_calls_and_results_reach_the_prompt(name):
    text = prompt_of(name, HISTORY)[2]
    for part in ("edit_time", "one.py", "two.py", "First result", "Second result"):
        assert part in text
    assert text.count(TEXT) == 1


@pytest.mark.parametrize(
    "name", ["mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"]
)
def test_a_text_that_the_template_drops_stands_before_its_calls(name):
    def prompt(first, second):
        turns = [HISTORY[1] | {"content": first}, *HISTORY[2:]]
        turns += [HISTORY[1] | {"content": second}, *HISTORY[2:]]
        return prompt_of(name, [HISTORY[0], *turns])[2]

    text = prompt(TEXT, 'A "second"\nlook.')
    assert f"[/INST]{TEXT}[TOOL_CALLS]" in text
    assert '[/TOOL_RESULTS]A "second"\nlook.[TOOL_CALLS]' in text
    assert text.replace(TEXT, "").replace('A "second"\nlook.', "") == prompt("", "")


@pytest.mark.parametrize(("name", "reply"), CALLS_IN_CONTENT.items())
def test_a_format_that_the_template_only_names(name, reply):
    bench = bench_of(name)
    form = bench.form("optional", TOOLS)
    assert bench.allows(form, reply)
    assert bench.read(form, reply) == ("", "", [("edit", {"path": "a", "force": True})])
    assert reply[: reply.index("edit") + 4] in prompt_of(name, HISTORY)[2]


QWEN, CODER, OSS, GEMMA = (
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
)
FUNCTIONARY = "meetkai-functionary-medium-v3.2"
OBJECT = '{"name": "edit", "arguments": {"path": "a"}}'
CALL, EDIT = f"<tool_call>\n{OBJECT}\n</tool_call>", [("edit", {"path": "a"})]
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
TO_EDIT = "<|channel|>commentary to=functions.edit"


def xml(**arguments):
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=edit>\n{values}</function>\n</tool_call>"


def unwrapped(**arguments):
    return re.sub(r"\s*</?tool_call>\s*", "", xml(**arguments))


@pytest.mark.parametrize("has_controls", [True, False])
@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        (QWEN, f"<think>Hm</think>{CALL}", ("Hm", "", EDIT)),
        (QWEN, f"\n<think>\nHm\n</think>\n{CALL}\n", ("Hm", "", EDIT)),
        (QWEN, '<tool_call>{"name":"edit","arguments":{"path":"a"}}</tool_call>', ("", "", EDIT)),
        (QWEN, f"<think>\nHm\n{CALL}", ("Hm", "", EDIT)),
        (QWEN, f"<think>Hm</think>\n\n{OBJECT}", ("Hm", "", EDIT)),
        (QWEN, f"{OBJECT}\n</tool_call>\n{CALL}", ("", "", EDIT * 2)),
        (QWEN, '{"name": "Ada", "arguments": 1}', ("", '{"name": "Ada", "arguments": 1}', [])),
        (QWEN, f"{CALL}\n\nIt is <b>done</b>.", ("", "It is <b>done</b>.", EDIT)),
        (QWEN, f"{OBJECT} Now\n{CALL}\n<3", ("", "Now\n<3", EDIT * 2)),
        (FUNCTIONARY, "edit the file", ("", "edit the file", [])),
        (FUNCTIONARY, "all\nedit {it}", ("", "edit {it}", [])),
        (FUNCTIONARY, "allow me", ("", "allow me", [])),
        (CODER, unwrapped(path="a"), ("", "", EDIT)),
        (CODER, f"Yes.\n\n{unwrapped(path='a')}\n</tool_call>", ("", "Yes.", EDIT)),
        (CODER, f"{unwrapped(path='a')}\n{xml(path='a')}{unwrapped(path='a')}", ("", "", EDIT * 3)),
        (CODER, OBJECT, ("", "", EDIT)),
        (CODER, f"<think>Hm {xml(path='a')}", ("Hm", "", EDIT)),
        (CODER, xml(force=False, path="a"), ("", "", [("edit", {"force": False, "path": "a"})])),
        (CODER, xml(path="a").replace("\n", ""), ("", "", EDIT)),
        (CODER, xml(path='"<a>"\n'), ("", "", [("edit", {"path": '"<a>"\n'})])),
        (
            "LFM2.5-8B-A1B",
            r"<|tool_call_start|>[edit(path='\'\n')]<|tool_call_end|>",
            ("", "", [("edit", {"path": "'\n"})]),
        ),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm[/THINK]Yes", ("Hm", "Yes", [])),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            "<think>Hm</think><response>Yes</response>",
            ("Hm", "Yes", []),
        ),
        (GEMMA, "<|channel>thought\nHm\n<channel|>Yes", ("Hm", "Yes", [])),
        (
            OSS,
            f'{ANALYSIS}{TO_EDIT} <|constrain|>json<|message|>{{"path":"a"}}',
            ("Hm", "", EDIT),
        ),
        (
            OSS,
            "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
            f'{TO_EDIT}<|message|>{{"path":"a"}}',
            ("", "Wait", EDIT),
        ),
    ],
)
def test_other_ways_in_which_models_write(name, reply, expected, has_controls):
    bench = bench_of(name, has_controls)
    form = bench.form("optional", TOOLS)
    assert bench.read(form, reply) == expected
    assert bench.allows(form, reply)


def test_a_tool_whose_name_starts_as_an_answer_does():
    bench = bench_of(FUNCTIONARY)
    form = bench.form("off", [{"function": {"name": "all_files", "parameters": PARAMETERS}}])
    assert bench.allows(form, 'all_files\n{"path": "a"}')
    assert not bench.allows(form, 'all_files\n{"file": "a"}')
    assert parse(form, "all\nYes") == ("", "Yes", [])


def test_a_call_that_thoughts_only_consider_stays_in_them():
    bench = bench_of(QWEN, has_controls=False)
    form, reply = bench.form("open", TOOLS), f"Maybe\n{CALL} but no.</think>No"
    assert bench.allows(form, reply)
    assert bench.read(form, reply) == (f"Maybe\n{CALL} but no.", "No", [])


@pytest.mark.parametrize("has_controls", [True, False])
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (QWEN, CALL.replace("path", "file")),
        (QWEN, OBJECT.replace('"a"', "1")),
        (QWEN, "<think>" + CALL.replace("edit", "erase")),
        (QWEN, f"{CALL} And {CALL.replace('path', 'file')}"),
        (FUNCTIONARY, 'edit\n{"file": "a"}'),
        (CODER, f"Yes. {unwrapped(force=True)}"),
        (CODER, xml(force=True)),
        (CODER, xml(path="a", mode="ad")),
        (CODER, xml(path="a", code="x")),
        (CODER, xml(path="a", offset=-6)),
        (CODER, xml(path="a", code="xx").replace("code", "path")),
        (GEMMA, '<|tool_call>call:edit{path:<|"|>a<|"|>,tags:[1]}<tool_call|>'),
    ],
)
def test_invalid_calls_are_masked(name, reply, has_controls):
    bench = bench_of(name, has_controls)
    assert not bench.allows(bench.form("optional", TOOLS), reply)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        *((QWEN, f"<think>Hm</think>{gap}7") for gap in ("", "\n", "\n\n")),
        (OSS, f"{ANALYSIS}<|channel|>final<|message|>7"),
    ],
)
def test_a_schema_binds_only_the_answer(name, reply):
    bench = bench_of(name)
    form = bench.form("optional", [CLOCK], JsonSchema({"type": "integer"}))
    assert bench.allows(form, reply)
    assert not bench.allows(form, reply + "x")
    assert bench.read(form, reply) == ("Hm", "7", [])


@pytest.mark.parametrize("name", [QWEN, CODER, "Qwen-QwQ-32B"])
@pytest.mark.parametrize("thoughts", ["", "\nLet me"])
def test_unclosed_thoughts_are_continued(name, thoughts):
    messages = [HISTORY[0], {"role": "assistant", "content": f"<think>{thoughts}"}]
    thinking, tokens, text = prompt_of(name, messages, continues=True, tools=None)
    assert thinking == "open"
    assert text.endswith(f"assistant\n<think>{thoughts}")
    assert tokens.count(bench_of(name).tokenizer.control_ids["<think>"]) == 1
