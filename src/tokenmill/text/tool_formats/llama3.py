"""Llama 3.1 to 3.3: the whole reply is {"name": ..., "parameters": {...}}."""

from collections.abc import Sequence

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark, literal, repeated
from tokenmill.text.scanner import Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.json_calls import call_grammar, call_opening, read_call

_KEY = "parameters"
# A control token that these models often put first. It has no text, so the parser never sees it.
_TAG = "<|python_tag|>"


class Llama3(ToolFormat):
    name = "llama3"
    signature = r'\{"name": "probe", "parameters": '

    def opening(self, name: str) -> str:
        return call_opening(name, _KEY)

    def commitment(self, name: str) -> str:
        # The models sometimes go on with "arguments", which would pass for plain text.
        return self.opening(name).rpartition(_KEY)[0]

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        calls = repeated(call_grammar(lark, tools, _KEY), literal("; "), parallel)
        return f"{lark.marker(_TAG)}? {calls}" if lark.has_token(_TAG) else calls

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        while True:
            yield from read_call(scanner, sink, _KEY)
            yield from scanner.expect(";")
