"""The object {"name": ..., "arguments": {...}}, which several formats wrap."""

from collections.abc import Sequence

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark, either, literal, repeated
from tokenmill.text.scanner import Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink


def call_grammar(lark: Lark, tools: Sequence[Tool]) -> str:
    starts = []
    for tool in tools:
        opening = literal(f'{{"name": "{tool.name}", "arguments": ')
        starts.append(f"{opening} {lark.json(tool.parameters)}")
    return lark.rule(f"{either(starts)} {literal('}')}")


def read_call(scanner: Scanner, sink: CallSink, key: str = "arguments") -> Reading[None]:
    yield from scanner.expect("{")
    if (yield from scanner.take('"type"')):
        yield from scanner.expect(":", '"function"', ",")
    yield from scanner.expect('"name"', ":", '"')
    sink.start_call((yield from scanner.read_until('"')))
    yield from scanner.expect(",", f'"{key}"', ":")
    yield from scanner.copy_json(sink.arguments)
    yield from scanner.expect("}")


def list_grammar(lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
    return f'"[" {repeated(call_grammar(lark, tools), literal(", "), parallel)} "]"'


def read_list(scanner: Scanner, sink: CallSink) -> Reading[None]:
    yield from scanner.expect("[")
    yield from read_call(scanner, sink)
    while (yield from scanner.take(",")):
        yield from read_call(scanner, sink)
    yield from scanner.expect("]")
