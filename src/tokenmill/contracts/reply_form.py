"""The parts that a reply may have: reasoning, then an answer or calls of tools."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.contracts.constraint import Grammar

Thinking = Literal["off", "optional", "open"]
"""With "open", the prompt has already begun the reasoning."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """A JSON schema that is known to compile."""
    is_strict: bool = True


@dataclass(frozen=True)
class ReplyForm:
    """The default is plain text."""

    thinking: Thinking = "off"
    tool_format: str | None = None
    tools: tuple[Tool, ...] = ()
    calls_follow_text: bool = False
    """Otherwise a reply is calls from its start, or has none."""
    grammar: Grammar | None = None
    keeps_leading_space: bool = False
    """Some tokenizers drop it at a text's start, but to a completion or a grammar it is text."""
