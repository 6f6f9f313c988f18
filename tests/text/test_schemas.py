"""The grammars of tools' schemas, byte by byte, against the jsonschema library's verdict."""

import datetime
import itertools
import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from tokenmill import BadRequestError
from tokenmill.contracts.limits import MAX_GRAMMAR_CHARACTERS
from tokenmill.text.grammar.answers import from_ebnf
from tokenmill.text.grammar.json_values import json_value
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.grammar.schema import prepare_parameters, prepare_schema

BYTES = LLTokenizer("byte")
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def source_of(parameters, strict=False):
    lark = Lark({})
    return lark.source(json_value(lark, prepare_parameters(parameters, ("tools",), strict)))


class Language:
    def __init__(self, argument, strict=False):
        self.schema = {"properties": {"v": argument}, "required": ["v"]}
        self.matcher = LLMatcher(BYTES, source_of(self.schema, strict), log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def __contains__(self, value):
        return self.has_text(json.dumps({"v": value}))

    def has_text(self, text):
        matcher, data = self.matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    def sample(self, rng):
        """A random walk, which must never reach a dead end. None if it goes on too long."""
        matcher, text = self.matcher.deep_copy(), bytearray()
        while not matcher.is_stopped() and len(text) < 150:
            bias = matcher.compute_logit_bias()
            allowed = [byte for byte in range(128) if bias[byte]]
            liked = [byte for byte in allowed if byte in b'",]}ab1']
            text.append(rng.choice(liked if liked and rng.random() < 0.7 else allowed))
            assert matcher.consume_token(text[-1]), text
        return json.loads(text) if matcher.is_stopped() else None


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


SCALARS = [None, True, 0, 7, -1.5, "", "a", "xy", "é\n😀"]
OBJECTS = [
    dict(zip(keys, values, strict=True))
    for size in range(4)
    for keys in itertools.permutations("abc", size)
    for values in itertools.product([1, "a"], repeat=size)
]
ARRAYS = [list(items) for size in range(4) for items in itertools.product([1, "a"], repeat=size)]
VALUES = [
    *SCALARS,
    *OBJECTS,
    *ARRAYS,
    *([o] for o in OBJECTS[::3]),
    *({"a": o} for o in OBJECTS[::3]),
]
OPEN = {"additionalProperties": True}

EXACT = [
    {},
    {"type": "object", "properties": {}},
    closed(),
    closed("a", a=INTEGER, b=STRING, c={}),
    closed("abc", a=INTEGER, b=STRING, c={"enum": [1, None]}),
    closed(a=closed("b", a=INTEGER, b=STRING), b=False, c={"allOf": [INTEGER, STRING]}),
    closed(a={"$ref": "#/properties/v"}, b=INTEGER, c=STRING),
    closed(a=INTEGER, b=STRING) | {"minProperties": 1},
    closed("c", a=INTEGER, b=STRING, c={}) | {"maxProperties": 2},
    {"properties": {"b": STRING}, "required": ["c"], "additionalProperties": INTEGER},
    {"properties": {"b": STRING}, "required": ["b"], "maxProperties": 2} | OPEN,
    closed(a=INTEGER) | {"minProperties": 1},
    closed("a", a=INTEGER) | OPEN | {"maxProperties": 1},
    {"type": "object", "minProperties": 1, "maxProperties": 2},
    {"properties": {"a": {}}, "patternProperties": {"^a|^b$": INTEGER}},
    {"patternProperties": {"[ab]": STRING}, "additionalProperties": False},
    {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": STRING}, "required": ["b"]}]},
    closed(a=INTEGER, b=STRING, c={}) | {"anyOf": [{"required": ["a"]}, {"required": ["c"]}]},
    {"oneOf": [closed("a", a={"const": 1}, b=STRING), closed("a", a={"const": "a"}, c=INTEGER)]},
    {"anyOf": [closed(a=closed()), closed("b", a={}, b=INTEGER), {"type": "null"}]},
    {"enum": [{"a": 1, "b": "a"}, [1, "a"], "xy", 7]},
    {"type": "array", "items": closed("a", a=INTEGER, b=STRING), "minItems": 1},
    {"prefixItems": [INTEGER, STRING], "items": INTEGER, "minItems": 1},
    {"type": "array", "prefixItems": [INTEGER], "items": False},
    {"type": "array", "minItems": 2, "maxItems": 2},
    {"type": "array", "maxItems": 0},
    {"type": "array", "maxItems": 10**9, "minItems": 3},
    {"type": ["string", "number"], "maxLength": 3, "minLength": 2, "maximum": 0},
    {"allOf": [{"minimum": -5, "type": "number"}, {"minimum": 1, "type": "integer"}]},
]


@pytest.mark.parametrize("argument", EXACT)
def test_exactly_the_valid_values_are_allowed_in_any_order(argument, caplog):
    language = Language(argument, strict=True)
    validator = jsonschema.Draft202012Validator(language.schema)
    for value in VALUES:
        assert (value in language) == validator.is_valid({"v": value}), value
    rng = random.Random(0)
    for value in filter(None, (language.sample(rng) for _ in range(4))):
        validator.validate(value)
    assert not caplog.text


@pytest.mark.parametrize(
    ("argument", "still_refused"),
    [
        ({"type": "string", "pattern": "^(?!x).+$"}, ""),
        ({"type": "string", "pattern": r"^(?=.*(a|[)]))\b[a-z]+(?<!y)$"}, "A"),
        ({"type": "string", "pattern": r"^(x)\1?y$"}, "a"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, ["a"]),
        ({"type": "array", "contains": STRING, "maxItems": 2}, [1, 1, 1]),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER}, {"c": 1}),
        ({"propertyNames": {"pattern": "^[ab]$"}}, {"c": 1}),
        ({"propertyNames": {"maxLength": 1}, "properties": {"a": INTEGER}}, {"a": "a"}),
        ({"type": "string", "not": {"const": "a"}}, 1),
        ({"anyOf": [{"not": {}}, STRING]}, 1),
        ({"oneOf": [STRING, {"type": "string", "maxLength": 1}]}, 1),
        ({"oneOf": [STRING, {"maxLength": 1}], "anyOf": [STRING, INTEGER]}, None),
        (closed(a=INTEGER) | {"patternProperties": {"^(?!c)": {}}}, {"a": "a"}),
        ({"properties": {"a": INTEGER}, "dependentRequired": {"a": ["b"]}}, {"a": "a"}),
        ({"properties": {"a": INTEGER}, "if": {}, "then": {"required": ["c"]}}, {"a": "a"}),
        ({"properties": {"a": INTEGER}, "unevaluatedProperties": STRING}, {"a": "a"}),
        ({"properties": {"a": INTEGER}, "minProperties": 2}, {"a": "a", "b": 1}),
    ],
)
def test_what_cannot_be_enforced_is_widened_unless_strict(argument, still_refused):
    language = Language(argument)
    validator = jsonschema.Draft202012Validator(argument)
    valid = [value for value in VALUES if validator.is_valid(value)]
    assert valid
    assert [value for value in valid if value not in language] == []
    assert still_refused not in language
    with pytest.raises(BadRequestError, match="at #/properties/v"):
        Language(argument, strict=True)


@pytest.mark.parametrize(
    ("argument", "allowed", "refused"),
    [
        (closed(a="string", b=INTEGER), {"a": 1}, {"b": "a"}),
        (closed(a={"type": "strnig"}, b=INTEGER), {"a": 1}, {"b": "a"}),
        (closed(a={"$ref": "#/gone"}, b=INTEGER), {"a": 1}, {"b": "a"}),
        (closed(a={"type": "string", "required": True}), {"a": "a"}, {"a": 1}),
        (closed(a={"required": True, "minItems": "1", "items": 3}), {"a": [1]}, {"b": 1}),
        ({"$schema": DRAFT_7, "prefixItems": [{"type": 5}, INTEGER]}, ["a", 1], [1, "a"]),
        ({"type": "array", "minItems": 1, "maxItems": "2"}, [1, 1, 1], []),
        ({"type": "integer", "minimum": 0, "maximum": 2**63 - 1}, 2**62, -1),
        ({"type": "array", "items": [INTEGER], "additionalItems": STRING}, [1, "a"], [1, 1]),
    ],
)
def test_sloppy_schemas_keep_the_rest(argument, allowed, refused):
    language = Language(argument)
    assert allowed in language
    assert refused not in language


def test_too_many_faults_leave_the_outline(monkeypatch):
    monkeypatch.setattr("tokenmill.text.grammar.schema_loosening._MOST_SEARCHES", 0)
    language = Language({"type": "integer", "minimum": 9, "maximum": 3})
    assert 1 in language
    assert "a" not in language
    assert not language.has_text("{}")


def test_only_a_whole_tool_without_properties_takes_nothing():
    for parameters in (None, {}, {"type": "object", "properties": {}, "required": []}):
        matcher = LLMatcher(BYTES, source_of(parameters))
        assert matcher.validate_tokens(list(b"{}")) == 2
        assert matcher.validate_tokens(list(b'{"')) == 1


def test_layouts_and_spellings():
    language = Language(closed(a={"items": STRING}, b=STRING) | {"additionalProperties": INTEGER})
    value = {"v": {"b": "é/", "a": ["x", "y"]}}
    for layout in ({"separators": (",", ":")}, {"indent": 4}, {"ensure_ascii": False}):
        assert language.has_text(json.dumps(value, **layout))
    assert language.has_text(r'{ "v": {"b": "\/"} }')
    assert not language.has_text('{"v": {"b": "", "b": ""}}')
    assert not language.has_text(r'{"v": {"\u0062": 1}}')
    assert not language.has_text(r'{"v": {"b": "\ud800"}}')
    assert not language.has_text('{"v":  {}}')


@pytest.mark.parametrize(("keys", "required"), [(64, 64), (64, 0), (80, 20), (70, 66)])
def test_many_keys(keys, required):
    names = [f"k{index}" for index in range(keys)]
    argument = closed(names[:required], **dict.fromkeys(names, INTEGER))
    assert len(source_of(argument)) < 250 * keys
    language = Language(argument)
    queued = names[57:required] if required > 64 else []
    order = [name for name in reversed(names) if name not in queued]
    value = dict.fromkeys([*queued, *order], 1)
    assert value in language
    for name in names[:required:7]:
        assert {key: 1 for key in value if key != name} not in language


def test_only_dates_that_exist():
    dates, moments = (Language(STRING | {"format": name}) for name in ("date", "date-time"))
    days = [(2023, month, day) for month in range(14) for day in (0, 1, 19, 28, 29, 30, 31, 32)]
    years = [*range(30), *range(0, 10_000, 100), *range(1990, 2100)]
    for year, month, day in [*days, (0, 3, 1), (1, 3, 1), *((year, 2, 29) for year in years)]:
        try:
            exists = bool(datetime.date(year, month, day))
        except ValueError:
            exists = False
        text = f"{year:04}-{month:02}-{day:02}"
        assert (text in dates, f"{text}T23:59:59.5+01:00" in moments) == (exists, exists), text
    assert "2024-01-01T10:15:60Z" not in moments
    february = Language(STRING | {"format": "date", "pattern": "-02-"}, strict=True)
    assert [day in february for day in ("2024-02-29", "2023-02-29", "2024-03-01")] == [1, 0, 0]


def test_a_slow_search_never_changes_what_is_enforced(monkeypatch):
    impossible = {"type": "integer", "minimum": 7, "maximum": 3}
    listed = {"level": impossible, "unit": {"enum": ["slow"]}}
    schema = {"type": "object", "properties": listed, "required": ["level"]}
    monkeypatch.setattr("tokenmill.text.grammar.schema_faults._SEARCH_SECONDS", -1)
    with monkeypatch.context() as loaded:
        loaded.setattr("tokenmill.text.grammar.schema_loosening._SECONDS", -1)
        with pytest.raises(BadRequestError, match="takes too long"):
            prepare_schema(schema, ("format",), strict=False)
    assert prepare_schema(schema, ("format",), strict=False)["properties"]["unit"] == listed["unit"]


# A scan that starts again at each character of these runs would hold the GIL for minutes.
LONGEST_RUN = MAX_GRAMMAR_CHARACTERS - 100


@pytest.mark.parametrize("grammar", ['root ::= "a"{ 1 , 2 } "b"{1, }', '  start: "a"'])
def test_a_grammar_may_start_with_any_number_of_blank_lines(grammar):
    source = from_ebnf("\n" * LONGEST_RUN + grammar, ("grammar",))
    assert source.lstrip() == from_ebnf(grammar, ("grammar",)).lstrip()
    assert not LLMatcher(BYTES, source, log_level=0).is_error()


def test_a_long_unclosed_repetition_is_refused():
    with pytest.raises(BadRequestError, match="line 1 has an unexpected '{'"):
        from_ebnf('root ::= "a"{1,' + " " * LONGEST_RUN, ("grammar",))


def test_a_long_pattern_of_unclosed_classes_is_dropped_from_a_schema_that_is_not_strict():
    assert "text" in Language({"type": "string", "pattern": "[" * LONGEST_RUN})
