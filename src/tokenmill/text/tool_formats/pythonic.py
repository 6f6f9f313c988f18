"""Python-call style, as Llama 4 writes it: the whole reply is [name(key=value, ...), ...]."""

from collections.abc import Sequence
from functools import partial

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark, either, literal, repeated
from tokenmill.text.scanner import EndOfText, Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.keywords import (
    PYTHON_CONSTANTS,
    Argument,
    arguments_grammar,
    json_key,
    plain_types,
)

_COMMA = literal(", ")
_CONSTANTS_OF_TYPE = {"boolean": ("True", "False"), "null": ("None",)}


class Pythonic(ToolFormat):
    name = "pythonic"
    signature = r"\[probe\(key="

    def openings(self, name: str) -> list[str]:
        return [f"[{name}("]

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        write = partial(_argument_grammar, lark)
        call = either(
            f'{literal(tool.name + "(")} {arguments_grammar(lark, tool, write, _COMMA)} ")"'
            for tool in tools
        )
        return f'"[" {repeated(lark.rule(call), _COMMA, parallel)} "]"'

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        yield from scanner.expect("[")
        yield from _read_call(scanner, sink)
        while (yield from scanner.take(", ")):
            yield from _read_call(scanner, sink)
        yield from scanner.expect("]")


def _argument_grammar(lark: Lark, argument: Argument) -> str:
    """Values are JSON, which is Python but for its three constants."""
    values = [lark.json(argument.standalone)]
    for kind in sorted(plain_types(argument.schema)):
        values += map(literal, _CONSTANTS_OF_TYPE.get(kind, ()))
    return f"{literal(argument.name + '=')} {either(values)}"


def _read_call(scanner: Scanner, sink: CallSink) -> Reading[None]:
    sink.start_call((yield from scanner.read_until("(")))
    sink.arguments("{")
    is_first = True
    while not (yield from scanner.take(")")):
        yield from scanner.take(", ")
        sink.arguments(json_key((yield from scanner.read_until("=")), is_first))
        if constant := (yield from scanner.take(*PYTHON_CONSTANTS)):
            sink.arguments(PYTHON_CONSTANTS[constant])
        elif scanner.has_ended:
            raise EndOfText
        else:
            yield from scanner.copy_json(sink.arguments)
        is_first = False
    sink.arguments("}")
