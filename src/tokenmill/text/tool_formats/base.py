"""What a tool format provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.scanner import Reading, Scanner


class CallSink(Protocol):
    def start_call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """The next piece of the latest call's arguments, which join into a JSON object."""


class ToolFormat(ABC):
    name: str
    signature: str
    """A regular expression for how a template writes the call `probe(key="value")`."""
    marker = ""
    """It starts the calls, and text may come before it. Without one, calls open the reply."""
    inner_markers: tuple[str, ...] = ()
    """Other parts that a model may have as control tokens."""
    short_ids = False
    """Whether its templates take only call ids of nine letters and digits."""

    def openings(self, name: str) -> list[str]:
        """How a reply may start that calls this tool."""
        return [self.marker]

    def commitments(self, name: str) -> list[str]:
        """The starts of `openings`, after which a reply must be a call."""
        return self.openings(name)

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """An expression for all that follows the first marker."""

    @abstractmethod
    def read(self, scanner: Scanner, tools: Sequence[Tool], sink: CallSink) -> Reading[None]:
        """Read what `grammar` describes."""
