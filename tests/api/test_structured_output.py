import json
import re
import threading
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.support.checkpoints import HELLO, make_checkpoint, quiet_engine
from tests.support.faults import core_of
from tests.support.tokenizers import byte_fallback
from tokenmill import BadRequestError, ConstraintError


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


SHORT = {"type": "string", "maxLength": 4}
TREE = {
    "type": "object",
    "properties": {
        "name": SHORT,
        "children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    },
    "required": ["name"],
}
SCHEMAS = [
    TREE,
    {"type": "integer", "minimum": -7, "maximum": 130},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^([a-c]{2}-){2}\\d$"},
    {"const": {"end": "<|im_end|>", "中": [1.5, None, "\x1b"]}},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False},
    {
        "allOf": [
            {"properties": {"a": SHORT}, "required": ["a"]},
            {"maxProperties": 1, "type": "object"},
        ]
    },
    {
        "properties": {"a": SHORT},
        "required": ["a", "b"],
        "additionalProperties": {"enum": [0]},
        "maxProperties": 2,
        "type": "object",
    },
    {"type": "array", "items": {"type": "null"}, "maxItems": 3, "uniqueItems": False},
    {"type": "string", "format": "path", "maxLength": 3},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema(),
    # A random model would add properties to these without end, unless they are closed.
    {"type": "object", "properties": {"a": {"oneOf": [{"const": "C"}, {"const": "F"}]}}},
    {"allOf": [{"$ref": "#/x/a"}], "x": {"a": {"type": "object", "properties": {"a": SHORT}}}},
]
PERSON = {
    "type": "object",
    "properties": {"the quick brown fox": SHORT, "jumps over the lazy dog": {"type": "boolean"}},
    "required": ["the quick brown fox", "jumps over the lazy dog"],
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def answer(engine, format, **options):
    options = {"messages": HELLO, "seed": 1, "max_tokens": 600} | options
    return engine.chat.completions.create(response_format=format, **options)


def answers(engine, format):
    choices = answer(engine, format, n=8).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.message.content for choice in choices]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_random_model_keeps_to_the_schema(engine, schema):
    for text in answers(engine, schema_format(schema)):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        ({"type": "regex", "regex": r" \d{2}/[é\n]"}, r" [0-9]{2}/[é\n]"),
        ({"type": "choice", "choice": ["yes", 'y"\n', "", "好"]}, 'yes|y"\n||好'),
        ({"type": "grammar", "grammar": 'root ::= "(" root ")" | [a-z]\r\n'}, r"\(*[a-z]\)*"),
        (
            {"type": "grammar", "grammar": 'root ::= start "a" # one\nstart ::= [ab]{1, 3} | '},
            "[ab]{0,3}a",
        ),
        (
            {"type": "grammar", "grammar": r'root ::= "\u00e9\[" [\u0061-c\]/^-] ( | "\x41")'},
            r"é\[[]a-c/^-]A?",
        ),
        ({"type": "grammar", "grammar": 'start: "a" /[0-9]/'}, "a[0-9]"),
        ({"type": "json_object", "schema": '{"enum": [[1, 2]]}'}, r"\[1, 2\]"),
    ],
)
@pytest.mark.parametrize("sentence_piece", [False, True])
def test_other_kinds_of_constraint(tiny_copy, format, pattern, sentence_piece):
    if sentence_piece:
        byte_fallback().save(str(tiny_copy / "tokenizer.json"))
    with quiet_engine(tiny_copy) as engine:
        for text in answers(engine, format):
            assert re.fullmatch(pattern, text)
        completion = engine.completions.create(prompt="a", response_format=format, seed=0)
        assert re.fullmatch(pattern, completion.choices[0].text)


def test_a_model_that_prefers_whitespace_gets_none(engine):
    bias = {engine.tokenizer.encode(text)[0]: 50 for text in " \n\t"}
    bias[engine.tokenizer.encode("}")[0]] = 20
    choice = answer(engine, {"type": "json_object"}, logit_bias=bias, temperature=0).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("{}", "stop")


@pytest.mark.parametrize("logprobs", [False, True])
def test_forced_tokens_take_no_step_each(engine, logprobs):
    usage = answer(engine, schema_format(PERSON), logprobs=logprobs).usage
    steps = sum(count for count, _ in core_of(engine).counters.decode_steps.values())
    forced = usage.extra["jump_forward_tokens"]
    assert forced > usage.completion_tokens / 2
    assert steps <= usage.completion_tokens - forced


def test_forced_tokens_have_their_true_logprobs(engine):
    plain = answer(engine, schema_format(PERSON)).choices[0]
    scored = answer(engine, schema_format(PERSON), logprobs=True).choices[0]
    assert scored.message == plain.message
    entries = scored.logprobs.content
    token_of = {core_of(engine)._tokenizer.token_bytes(token): token for token in range(400)}
    tokens = engine.conv_template.encode(HELLO) + [token_of[bytes(e.bytes)] for e in entries]
    again = engine.completions.create(prompt=tokens, prompt_logprobs=0, max_tokens=0).choices[0]
    assert [e.logprob for e in again.prompt_logprobs[-len(entries) :]] == [
        e.logprob for e in entries
    ]


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_limit_anywhere_gives_the_start_of_the_same_reply(engine, logprobs):
    format = schema_format({"const": "the quick brown fox jumps over the lazy dog, twice"})
    whole = answer(engine, format)
    for limit in range(whole.usage.completion_tokens + 1):
        reply = answer(engine, format, max_tokens=limit, logprobs=logprobs)
        assert reply.usage.completion_tokens == limit
        assert whole.choices[0].message.content.startswith(reply.choices[0].message.content)
        is_whole = limit == whole.usage.completion_tokens
        assert reply.choices[0].finish_reason == ("stop" if is_whole else "length")


def test_replies_are_the_same_in_a_crowded_cache(tiny, engine):
    def contents(engine):
        replies = engine.chat.completions.batch(
            [HELLO] * 3, response_format=schema_format(PERSON), seed=5, n=4, logprobs=True
        )
        return [reply.choices for reply in replies]

    with quiet_engine(tiny, max_total_sequence_length=128, prefill_chunk_size=3) as crowded:
        assert contents(crowded) == contents(engine)
        assert crowded.metrics()["preemptions_sum"] > 0


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"type": "strnig"}, "#, keyword 'type'"),
        ({"items": {"$ref": "#/$defs/gone"}}, "#/items, keyword '$ref'"),
        ({"properties": {"a/b": {"pattern": "(?=a)"}}}, "#/properties/a~1b, keyword 'pattern'"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"not": {}}}}, "#/$defs/a, keyword 'not'"),
        ({"anyOf": [SHORT, {"uniqueItems": True}]}, "#/anyOf/1, keyword 'uniqueItems'"),
        ({"oneOf": [SHORT, {"type": "string"}]}, "#, keyword 'oneOf'"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "#, keyword 'maximum'"),
        ({"properties": {"a": "string"}}, "#, keyword 'properties'"),
        ({"contains": {}, "x-guidance": {"lenient": True}}, "#, keyword 'contains'"),
    ],
)
def test_a_schema_is_refused_with_its_path_and_keyword(engine, schema, place):
    with pytest.raises(BadRequestError, match=re.escape(f"at {place}: ")) as caught:
        answer(engine, schema_format(schema))
    assert caught.value.param == "response_format.json_schema.schema"
    assert "Unimplemented keys" not in str(caught.value)


@pytest.mark.parametrize(
    ("format", "param"),
    [
        ({"type": "yaml"}, "response_format.type"),
        ({"type": "json_schema"}, "response_format.json_schema"),
        ({"type": "json_schema", "schema": {}}, "response_format.schema"),
        ({"type": "text", "regex": "a"}, "response_format.regex"),
        ({"type": "json_object", "schema": "{"}, "response_format.schema"),
        ({"type": "json_object", "schema": '{"minimum": NaN}'}, "response_format.schema"),
        ({"type": "json_object", "schema": {"$ref": "#"}}, "response_format"),
        ({"type": "regex", "regex": "("}, "response_format"),
        ({"type": "regex", "regex": "a" * 200_000}, "response_format.regex"),
        ({"type": "choice", "choice": []}, "response_format.choice"),
        ({"type": "grammar", "grammar": "root ::= missing"}, "response_format.grammar"),
    ],
)
def test_bad_formats_are_refused_by_name(engine, format, param):
    with pytest.raises(BadRequestError) as caught:
        answer(engine, format)
    assert caught.value.param == param


@pytest.mark.parametrize("kind", ["r", "R"])
def test_a_long_chain_of_rules_does_not_overflow_the_stack(engine, kind):
    rules = [f'{kind}{i}:"a"{kind}{i + 1}' for i in range(7000)]
    grammar = "\n".join([f"start: {kind}0", *rules, f'{kind}7000: "b"'])
    reply = answer(engine, {"type": "grammar", "grammar": grammar}, max_tokens=3)
    assert reply.choices[0].message.content == "aaa"


def test_large_bounds_compile(engine):
    schema = {"type": "array", "maxItems": 10**9, "items": {"type": "string", "maxLength": 10**9}}
    assert answer(engine, schema_format(schema), max_tokens=2).choices[0].message.content[0] == "["


def test_grammars_are_compiled_once_and_kept_within_a_size(engine, monkeypatch):
    kept = engine._slot.get().grammars._kept
    answer(engine, schema_format(PERSON))
    (first,) = kept.values()
    answer(engine, schema_format(PERSON))
    assert list(kept.values()) == [first]
    monkeypatch.setattr("tokenmill.text.grammar.compiler.KEPT_GRAMMAR_BYTES", 600_000)
    for number in range(4):
        answer(engine, schema_format({"const": number}))
    assert len(kept) == 2


def test_forced_text_uses_only_tokens_that_the_model_has(tmp_path):
    with quiet_engine(make_checkpoint(tmp_path, vocab_size=260)) as engine:
        format = {"type": "choice", "choice": ["the quick brown fox"]}
        reply = engine.completions.create(prompt=[5], response_format=format)
    assert reply.choices[0].text == "the quick brown fox"


def test_a_grammar_that_proves_too_complex_fails_alone(engine):
    with pytest.raises(ConstraintError, match="cannot be followed further"):
        answer(engine, {"type": "regex", "regex": "[ab]a{1000000}"})
    assert answer(engine, None, max_tokens=1).usage.completion_tokens == 1


def test_length_controls_are_refused_beside_a_grammar(engine):
    with pytest.raises(BadRequestError, match="ignore_eos cannot be used with response_format"):
        answer(engine, {"type": "json_object"}, ignore_eos=True)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"enum": [1234567890123456789]}, "enum"),
        ({"type": "integer", "minimum": 2**60}, "minimum"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
    ],
)
def test_what_the_library_would_enforce_wrongly_is_refused(engine, schema, keyword):
    with pytest.raises(BadRequestError, match=f"at #, keyword '{keyword}'"):
        answer(engine, schema_format(schema))


def test_a_grammar_that_does_not_compile_in_time_is_refused(engine, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("tokenmill.text.grammar.library._COMPILE_SECONDS", 0)
    monkeypatch.setattr(
        "tokenmill.text.grammar.compiler.LLMatcher", lambda *_, **__: released.wait()
    )
    with pytest.raises(BadRequestError, match="does not compile in 0 seconds"):
        answer(engine, {"type": "regex", "regex": "a"})
    released.set()
