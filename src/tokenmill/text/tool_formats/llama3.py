"""Llama 3.1 to 3.3: the whole reply is {"name": ..., "parameters": {...}}."""

from collections.abc import Sequence

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark, either, literal, repeated
from tokenmill.text.scanner import Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.json_calls import read_call

_KEY = "parameters"
# A control token that these models often put first. It has no text, so the parser never sees it.
_TAG = "<|python_tag|>"
# The models also write calls compactly, or shaped like the definitions in their prompt.
_LAYOUTS = (
    '{"name": "%s", "parameters": ',
    '{"name":"%s","parameters":',
    '{"type": "function", "name": "%s", "parameters": ',
    '{"type":"function","name":"%s","parameters":',
)


class Llama3(ToolFormat):
    name = "llama3"
    signature = r'\{"name": "probe", "parameters": '

    def openings(self, name: str) -> list[str]:
        return [layout % name for layout in _LAYOUTS]

    def commitments(self, name: str) -> list[str]:
        # The models sometimes go on with "arguments", which would pass for plain text.
        return [opening.rpartition(_KEY)[0] for opening in self.openings(name)]

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        starts = (
            f"{either(map(literal, self.openings(tool.name)))} {lark.json(tool.parameters)}"
            for tool in tools
        )
        calls = repeated(lark.rule(f"{either(starts)} {literal('}')}"), literal("; "), parallel)
        return f"{lark.marker(_TAG)}? {calls}" if lark.has_token(_TAG) else calls

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        while True:
            yield from read_call(scanner, sink, _KEY)
            yield from scanner.expect(";")
