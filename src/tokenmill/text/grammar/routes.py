"""Puts reasoning, the answer and calls of tools together into the stages of one grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.contracts.reply_form import Thinking, Tool
from tokenmill.text.grammar.compiler import GrammarCompiler, Stage
from tokenmill.text.grammar.lark import literal
from tokenmill.text.thinking import AFTER_THINKING, THINK_CLOSE, THINK_OPEN
from tokenmill.text.tool_formats.base import ToolFormat


@dataclass(frozen=True)
class Calls:
    format: ToolFormat
    tools: Sequence[Tool]
    choice: Literal["none", "auto", "required"]
    parallel: bool


def after_thinking(
    compiler: GrammarCompiler, thinking: Thinking, answers: list[Stage]
) -> list[Stage]:
    if thinking == "off":
        return answers
    lark = compiler.lark()
    closed = f"{lark.text_through(THINK_CLOSE)} {literal(AFTER_THINKING)}"
    thoughts = Stage(lark.source(closed), answers)
    if thinking == "open":
        return [thoughts]
    lark = compiler.lark()
    return [Stage(lark.source(lark.marker(THINK_OPEN)), [thoughts]), *answers]


def answers_or_calls(compiler: GrammarCompiler, answer: str | None, calls: Calls) -> list[Stage]:
    """`answer` is the Lark source of the answer, or None for free text."""
    format, lark = calls.format, compiler.lark()
    if calls.choice == "none":
        return [Stage(answer or _text_without_calls(compiler, calls))]
    rest = format.grammar(lark, calls.tools, calls.parallel)
    if format.marker and calls.choice == "auto" and answer is None:
        text = lark.text_without(format.marker)
        return [Stage(lark.source(f"{text} | {lark.text_through(format.marker)} {rest}"))]
    opening = lark.marker(format.marker) if format.marker else ""
    only_calls = Stage(lark.source(f"{opening} {rest}"))
    if calls.choice == "required":
        return [only_calls]
    return [only_calls, Stage(answer or _text_without_calls(compiler, calls))]


def _text_without_calls(compiler: GrammarCompiler, calls: Calls) -> str:
    format, lark = calls.format, compiler.lark()
    if format.marker:
        return lark.source(lark.text_without(format.marker))
    starts = [start for tool in calls.tools for start in format.commitments(tool.name)]
    return lark.source(lark.text_not_starting(starts))
