"""The parts that a reply may have: reasoning, then an answer or calls of tools.

The formats' strings are patterns, as `text/marker_patterns.py` defines them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # It imports NumPy, and every command imports this module.
    from tokenmill.contracts.constraint import Grammar

Thinking = Literal["off", "optional", "open"]
"""Whether a reply starts with reasoning. With "open", the prompt has already begun it."""
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class ReasoningFormat:
    """The delimiters of a model's thoughts. Either may span tokens, control tokens included."""

    open: str = "<think>"
    close: str = "</think>"
    is_message: bool = False
    """Whether thoughts are a message of their own, so that any prompt ends as `close` does."""


@dataclass(frozen=True)
class AnswerFormat:
    """What a model may write around the text of its answer. Most write nothing."""

    opens: tuple[str, ...] = ()
    closes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Slot:
    """What stands before and after one argument's value."""

    open: str
    close: str = ""


@dataclass(frozen=True)
class KeywordFormat:
    """Arguments that are written one by one, and not as a JSON object."""

    values: tuple[Slot, ...]
    """There are several where a slot names the value's type."""
    text: Slot | None = None
    """The slot of a string without quotes. Without one, strings are quoted values."""
    separator: str = ""
    quote: str = '"'
    """What encloses strings within values: JSON's quote, Python's, or a marker as Gemma 4's."""
    escaped_text: Slot | None = None
    """Another slot for a string that has markup in it, such as XML's CDATA."""


@dataclass(frozen=True)
class CallFormat:
    """Calls are `start head arguments (separator head arguments)* end`. Tuples are alternatives."""

    starts: tuple[str, ...]
    """What precedes the first name, where calls open the reply."""
    heads: tuple[str, ...]
    """From a tool's name to its arguments."""
    ends: tuple[str, ...]
    separators: tuple[str, ...] = ()
    """From one call's arguments to the next name. Without any, a reply has one call."""
    starts_after_text: tuple[str, ...] = ()
    """Each has a marker, which ends the text."""
    keywords: KeywordFormat | None = None
    ends_reply: bool = False
    """Whether nothing may follow the calls' end."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """A JSON schema that is known to compile."""


@dataclass(frozen=True)
class ReplyForm:
    """How a reply is parsed and constrained. The default is plain text."""

    thinking: Thinking = "off"
    call_formats: tuple[CallFormat, ...] = ()
    """The model's own format, and then others in which calls may open a reply."""
    tools: tuple[Tool, ...] = ()
    calls_follow_text: bool = False
    """Whether text may precede calls. Otherwise a reply is calls from its start, or has none."""
    grammar: "Grammar | None" = None
    keeps_leading_space: bool = False
    """Whether a first space stays, which some tokenizers drop. Completions and grammars need it."""
    reasoning: ReasoningFormat = ReasoningFormat()
    answer: AnswerFormat = AnswerFormat()
    first_timestamp: int = 0
    """In a transcript, the token of the time 0. All later tokens are timestamps too."""
