"""A JSON list of calls between <tool_call> tags. The generic prompt asks for this.

A model that was not trained on tools still knows when to close a list, whereas it would repeat
separately tagged calls without end.
"""

from collections.abc import Sequence

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.scanner import Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.hermes import CLOSE, OPEN
from tokenmill.text.tool_formats.json_calls import list_grammar, read_list


class TaggedList(ToolFormat):
    name = "tagged_list"
    signature = r'<tool_call>\[\{"name": "probe"'
    marker = OPEN
    inner_markers = (CLOSE,)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f"{list_grammar(lark, tools, parallel)} {lark.marker(CLOSE)}"

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        yield from read_list(scanner, sink)
        yield from scanner.expect(CLOSE)
