"""Grammar, parser and engine together, with a model that writes what the test wants."""

import contextlib
import json

import jsonschema
import pytest

from tests.support.checkpoints import HELLO
from tests.support.puppet import Puppet, decoded, join_stream, parts_of, tool_model
from tests.support.tool_templates import CALLS, CLOCK, TOOLS, WEATHER, WRITERS
from tokenmill import BadRequestError, ConstraintError

NUMBER = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}


class Model:
    def __init__(self, engine, format):
        self.engine, self.puppet, self.write_calls = engine, Puppet(engine), WRITERS[format]

    def says(self, text, **options):
        """The parts of the reply, which must be the same streamed or not."""
        self.puppet.will_write(text)
        options = {"messages": HELLO, "tools": TOOLS} | options
        create = self.engine.chat.completions.create
        self.reply = create(**options)
        parts = parts_of(self.reply.choices[0])
        if "max_tokens" not in options:  # The puppet cuts its tokens anew each time.
            assert join_stream(create(**options, stream=True)) == parts
        return parts

    def cannot_say(self, text, **options):
        with pytest.raises(ConstraintError):
            self.says(text, **options)


@pytest.fixture(
    scope="module",
    params=[(format, markers) for format in WRITERS for markers in ("text", "added", "control")],
    ids="-".join,
)
def model(request, tiny, tmp_path_factory):
    format, markers = request.param
    with tool_model(tiny, tmp_path_factory.mktemp("tools") / "m", format, markers) as engine:
        yield Model(engine, format)


@pytest.fixture
def hermes(tiny, tmp_path):
    with tool_model(tiny, tmp_path / "m", markers="added") as engine:
        yield Model(engine, "hermes")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_after_thinking(model, choice):
    text = "<think>\nHm.\n</think>\n\n" + model.write_calls(CALLS)
    reasoning, content, calls, finish = model.says(text, tool_choice=choice)
    assert (reasoning, content, decoded(calls), finish) == ("Hm.", "", CALLS, "tool_calls")
    message = model.reply.choices[0].message
    assert message.content is None
    assert len({call.id for call in message.tool_calls}) == len(CALLS)


def test_text_may_follow_calls(hermes):
    weather, clock = hermes.write_calls(CALLS[:1]), hermes.write_calls(CALLS[1:2])
    _, content, calls, finish = hermes.says(f"First.\n{weather}\nThen.\n{clock} Done.")
    assert (content, decoded(calls), finish) == ("First.\nThen. Done.", CALLS[:2], "tool_calls")
    assert hermes.says(f"{clock}\nDone.", tool_choice="required")[1] == "Done."
    hermes.cannot_say(f"{clock}Done.", response_format=NUMBER)


def test_the_choice_is_enforced(model):
    weather, clock = model.write_calls(CALLS[:1]), model.write_calls(CALLS[1:2])
    named = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert model.says("Hello [there]") == ("", "Hello [there]", [], "stop")
    assert model.says("Hello", tool_choice="none") == ("", "Hello", [], "stop")
    model.cannot_say(weather, tool_choice="none")
    model.cannot_say("Hello", tool_choice="required")
    for choice in (named, allowed):
        assert model.says(clock, tool_choice=choice)[2] == [("clock", "{}")]
        with contextlib.suppress(ConstraintError):  # Unless the grammar forces all that is left.
            assert model.says(weather, tool_choice=choice)[2] == [("clock", "{}")]


def test_one_call_where_parallel_calls_are_off(model):
    both = model.write_calls([("clock", {}), ("clock", {})])
    try:
        calls = model.says(both, parallel_tool_calls=False)[2]
    except ConstraintError:  # The list had to be closed where the puppet wanted a comma.
        calls = model.says(model.write_calls([("clock", {})]), parallel_tool_calls=False)[2]
    assert calls == [("clock", "{}")]


@pytest.mark.parametrize(
    "arguments", [{}, {"city": "a", "days": 10}, {"city": "a", "unit": "K"}, {"city": "a", "b": 1}]
)
def test_arguments_follow_their_schema(model, arguments):
    model.cannot_say(model.write_calls([("weather", arguments)]))


def test_a_schema_beside_tools_allows_either(model):
    assert model.says("12", response_format=NUMBER) == ("", "12", [], "stop")
    assert decoded(model.says(model.write_calls(CALLS), response_format=NUMBER)[2]) == CALLS
    model.cannot_say("twelve", response_format=NUMBER)


@pytest.mark.parametrize("format", WRITERS)
def test_a_random_model_makes_only_valid_calls(tiny, tmp_path, format):
    with tool_model(tiny, tmp_path / "m", format, "control") as engine:
        closers = {engine.tokenizer.encode(text)[0]: 4 for text in '"]}'}
        tool = json.loads(json.dumps(WEATHER))
        tool["function"]["parameters"]["properties"]["city"]["maxLength"] = 5
        reply = engine.chat.completions.create(
            messages=HELLO,
            tools=[tool],
            tool_choice={"type": "function", "function": {"name": "weather"}},
            reasoning_effort="none",
            logit_bias=closers,
            n=24,
            seed=0,
            max_tokens=300,
        )
    finished = [parts_of(choice) for choice in reply.choices if choice.finish_reason != "length"]
    assert len(finished) > 12
    for _, content, [(name, arguments)], finish in finished:
        assert (content, name, finish) == ("", "weather", "tool_calls")
        jsonschema.validate(json.loads(arguments), tool["function"]["parameters"])


def test_forbidding_calls_keeps_the_prompt(hermes):
    hermes.says("Hello")
    prompt = hermes.puppet.prompt
    hermes.says("Hello", tool_choice="none")
    assert hermes.puppet.prompt == prompt
    assert "The weather in a city." in prompt


def test_a_limit_inside_a_call_is_a_length_stop(hermes):
    assert hermes.says(hermes.write_calls(CALLS), max_tokens=50)[3] == "length"


def test_stops_and_schemas_apply_to_the_answer_only(hermes):
    thoughts = "<think>\nthe end</think>\n\n"
    assert hermes.says(thoughts + "an end here", stop="end") == ("the end", "an ", [], "stop")
    assert hermes.says(thoughts + "7", tools=None, response_format=NUMBER)[:2] == ("the end", "7")
    usage = hermes.reply.usage
    assert 3 <= usage.completion_tokens_details.reasoning_tokens <= usage.completion_tokens - 3
    call = [("weather", {"city": "the end"})]
    _, content, calls, _ = hermes.says("en\n" + hermes.write_calls(call), stop="end")
    assert (content, decoded(calls)) == ("en", call)


def test_the_prompt_decides_where_thinking_starts(hermes):
    opened = {"chat_template_kwargs": {"opens": True}, "tools": None}
    assert hermes.says("a</think>\n\nb", **opened) == ("a", "b", [], "stop")
    assert hermes.says("a", **opened) == ("a", "", [], "stop")
    assert hermes.says("a</think>\n\n7", **opened, response_format=NUMBER)[:2] == ("a", "7")
    off = {"reasoning_effort": "none", "tools": None}
    hermes.cannot_say("<think>a</think>\n\n7", **off, response_format=NUMBER)


def test_a_rule_leaves_text_for_what_follows_it(hermes):
    format = {"type": "grammar", "grammar": 'root ::= text "."\ntext ::= [a-z .]+'}
    assert hermes.says("a. b.", tools=None, response_format=format) == ("", "a. b.", [], "stop")


def test_escapes_cannot_disguise_a_property(hermes):
    schema = {"properties": {"a": {"type": "integer"}}, "additionalProperties": True}
    options = {"tools": None, "response_format": {"type": "json_object", "schema": schema}}
    assert hermes.says('{"b": "x"}', **options)[1] == '{"b": "x"}'
    hermes.cannot_say(r'{"\u0061": "x"}', **options)


def test_other_layouts_of_llama_3(tiny, tmp_path):
    with tool_model(tiny, tmp_path / "m", "llama3") as engine:
        model = Model(engine, "llama3")
        for start in ('{"name":"clock",', '{"type":"function","name":"clock",'):
            assert model.says(start + '"parameters":{}}')[1:3] == ("", [("clock", "{}")])


def test_a_tool_that_is_not_strict_is_enforced_in_part(hermes, caplog):
    properties = {"a": {"type": "array", "uniqueItems": True}, "b": {"pattern": "^(?!x)"}}
    function = {"name": "f", "parameters": {"properties": properties}}
    with pytest.raises(BadRequestError, match="#/properties/b, keyword 'pattern'"):
        hermes.says("", tools=[{"type": "function", "function": function | {"strict": True}}])
    lax = [{"type": "function", "function": function}]
    assert hermes.says(hermes.write_calls([("f", {"a": [1, 1]})]), tools=lax)[3] == "tool_calls"
    hermes.cannot_say(hermes.write_calls([("f", {"a": 1})]), tools=lax)
    assert "enforced only in part" in caplog.text


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": [CLOCK, CLOCK]}, "tools[1].function.name"),
        ({"tools": [{"type": "function", "function": {"name": 'a"'}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice"),
        ({"tools": TOOLS, "min_tokens": 3}, "min_tokens"),
    ],
)
def test_bad_tools_are_refused_by_name(engine, options, param):
    with pytest.raises(BadRequestError) as caught:
        engine.chat.completions.create(messages=HELLO, **options)
    assert caught.value.param == param


def test_a_refusal_stays_in_the_history(engine):
    def tokens(**fields):
        return engine.conv_template.encode([*HELLO, {"role": "assistant", **fields}])

    assert tokens(refusal="No.") == tokens(content="No.")
    assert tokens(content=[{"type": "refusal", "refusal": "No."}]) == tokens(content="No.")
