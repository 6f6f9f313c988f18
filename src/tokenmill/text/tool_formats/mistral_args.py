"""Mistral's newer models: [TOOL_CALLS]name[ARGS]{...} for each call."""

from collections.abc import Sequence

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark, either, literal, repeated
from tokenmill.text.scanner import Reading, Scanner
from tokenmill.text.tool_formats.base import CallSink, ToolFormat

_ARGUMENTS = "[ARGS]"


class MistralArgs(ToolFormat):
    name = "mistral_args"
    signature = r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]"
    marker = "[TOOL_CALLS]"
    inner_markers = (_ARGUMENTS,)
    short_ids = True

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = either(
            f"{literal(tool.name)} {lark.marker(_ARGUMENTS)} {lark.json(tool.parameters)}"
            for tool in tools
        )
        return repeated(lark.rule(call), lark.marker(self.marker), parallel)

    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        while True:
            sink.start_call((yield from scanner.read_until(_ARGUMENTS)))
            yield from scanner.copy_json(sink.arguments)
            yield from scanner.expect(self.marker)
