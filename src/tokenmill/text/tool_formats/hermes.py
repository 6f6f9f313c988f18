"""Hermes, Qwen2.5 and Qwen3: each call is a JSON object between <tool_call> tags."""

from collections.abc import Sequence

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import NEWLINE, Lark, repeated
from tokenmill.text.scanner import Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.json_calls import call_grammar, read_call

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    name = "hermes"
    signature = r'<tool_call>\s*\{\s*"name": ?"probe"'
    marker = OPEN
    inner_markers = (CLOSE,)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = f"{NEWLINE} {call_grammar(lark, tools)} {NEWLINE} {lark.marker(CLOSE)}"
        return repeated(call, f"{NEWLINE} {lark.marker(OPEN)}", parallel)

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        while True:
            yield from read_call(scanner, sink)
            yield from scanner.expect(CLOSE, OPEN)
