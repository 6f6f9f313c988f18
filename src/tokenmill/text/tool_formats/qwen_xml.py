"""Qwen3-Coder and Qwen3.5: <function=name> holds a <parameter=key> for each argument.

Strings stand there without quotes, so a value's type comes from the schema.
"""

import json
from collections.abc import Sequence
from functools import partial

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import NEWLINE, Lark, either, literal, repeated
from tokenmill.text.grammar.schema_walk import Schema
from tokenmill.text.scanner import EndOfText, Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.hermes import CLOSE, OPEN
from tokenmill.text.tool_formats.keywords import (
    ANNOTATIONS,
    PYTHON_CONSTANTS,
    Argument,
    arguments_grammar,
    arguments_of,
    json_key,
    plain_types,
)

_VALUE_END = "\n</parameter>\n"
_PYTHON_TYPES = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
}


class QwenXml(ToolFormat):
    name = "qwen_xml"
    signature = r"<tool_call>\s*<function=probe>"
    marker = OPEN
    inner_markers = (CLOSE,)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        write = partial(_argument_grammar, lark)
        starts = []
        for tool in tools:
            head = literal(f"<function={tool.name}>\n")
            starts.append(f"{head} {arguments_grammar(lark, tool, write, '')}")
        tail = literal("</function>\n")
        call = lark.rule(f"{NEWLINE} {either(starts)} {tail} {lark.marker(CLOSE)}")
        return repeated(call, f"{NEWLINE} {lark.marker(OPEN)}", parallel)

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        while True:
            yield from scanner.expect("<function=")
            name = yield from scanner.read_until(">\n")
            sink.start_call(name)
            declared = [arguments_of(tool) for tool in tools if tool.name == name]
            schemas = {argument.name: argument.schema for found in declared for argument in found}
            yield from _read_arguments(scanner, schemas, sink)
            yield from scanner.expect(CLOSE, OPEN)


def _string_choices(schema: Schema) -> list[str]:
    choices = schema.get("enum", [])
    is_plain = schema.keys() - ANNOTATIONS <= {"type", "enum"}
    is_text = schema.get("type", "string") == "string" and all(isinstance(c, str) for c in choices)
    return choices if is_plain and is_text else []


def _argument_grammar(lark: Lark, argument: Argument) -> str:
    """A string with further limits is written as JSON, where llguidance can enforce them."""
    head = literal(f"<parameter={argument.name}>\n")
    if choices := _string_choices(argument.schema):
        return f"{head} {either(literal(choice + _VALUE_END) for choice in choices)}"
    if "string" in plain_types(argument.schema):
        return f"{head} {lark.text_through(_VALUE_END)}"
    return f"{head} {lark.json(argument.standalone)} {literal(_VALUE_END)}"


def _read_arguments(scanner: Scanner, schemas: dict[str, Schema], sink: CallSink) -> Reading[None]:
    sink.arguments("{")
    is_first = True
    while (yield from scanner.take("<parameter=")):
        name = yield from scanner.read_until(">\n")
        sink.arguments(json_key(name, is_first))
        yield from _read_value(scanner, schemas.get(name, {}), sink)
        is_first = False
    yield from scanner.expect("</function>")
    sink.arguments("}")


def _read_value(scanner: Scanner, schema: Schema, sink: CallSink) -> Reading[None]:
    types = {"string"} if _string_choices(schema) else plain_types(schema)
    if "string" not in types:
        yield from scanner.copy_json(sink.arguments)
        yield from scanner.read_until(_VALUE_END)
    elif len(types) > 1:
        sink.arguments(_typed((yield from scanner.read_until(_VALUE_END)), types))
    else:
        yield from _copy_string(scanner, sink)


def _copy_string(scanner: Scanner, sink: CallSink) -> Reading[None]:
    def copy(text: str) -> None:
        if not scanner.has_ended:  # What is left then is the start of the closing tag.
            sink.arguments(_quoted(text)[1:-1])

    sink.arguments('"')
    if not (yield from scanner.copy_until([_VALUE_END], copy)):
        raise EndOfText
    sink.arguments('"')


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a value of a union: another of its types if the text spells one."""
    try:
        value = json.loads(PYTHON_CONSTANTS.get(text, text))
        if any(type(value) in _PYTHON_TYPES.get(kind, ()) for kind in types):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
