"""Mistral's older models: [TOOL_CALLS], then a JSON list of calls."""

from collections.abc import Sequence

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.scanner import Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.json_calls import list_grammar, read_list


class Mistral(ToolFormat):
    name = "mistral"
    signature = r'\[TOOL_CALLS\] ?\[\{"name": "probe"'
    marker = "[TOOL_CALLS]"
    short_ids = True

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f'" "? {list_grammar(lark, tools, parallel)}'

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        return read_list(scanner, sink)
