"""What a request gives back, in our own terms. Every dialect translates these into its replies.

Events travel in groups. A stream has [Start], then a group for what one choice gained with a
token, and last [End]. Within a group, log probabilities come before their text. A failure is
raised. Between processes it travels as an `Error` in place of a group.
"""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import TokenmillError
from tokenmill.contracts.request import ALTERNATIVE, FinishReason, RequestStats
from tokenmill.ir.arrays import F32

# JSON cannot hold minus infinity; this is OpenAI's stand-in.
LOWEST_LOGPROB = -9999.0


@dataclass(slots=True)
class Start:
    """The engine has accepted the request."""

    prompt_tokens: int
    ignored: tuple[str, ...] = ()
    """Names for the parts of the request that the model cannot take."""
    truncated_tokens: int = 0
    """How many tokens were cut from the input, at the caller's wish."""
    truncated_messages: int = 0


@dataclass(slots=True)
class Text:
    choice: int
    text: str


@dataclass(slots=True)
class Reasoning:
    choice: int
    text: str


@dataclass(slots=True)
class Call:
    """A piece of the choice's tool call number `index`. Only the first piece has the name."""

    choice: int
    index: int
    name: str | None
    arguments: str
    """The pieces join into a JSON object, unless the token limit cuts it."""


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass(slots=True)
class ScoredToken:
    content: bytes
    """It may be part of a character."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    offset: int = 0
    """In a plain completion, the number of characters ahead of the token in its choice's text."""
    id: int = field(kw_only=True)
    packed: bytes = field(default=b"", kw_only=True)
    """The alternatives as the engine gave them. A reply may have millions, so they stay packed."""
    contents: Mapping[int, bytes] | None = field(default=None, kw_only=True)
    """The alternatives' contents by id, shared with other tokens."""

    @property
    def alternatives(self) -> list["ScoredToken"]:
        contents = self.contents or {}
        return [
            ScoredToken(contents[token], max(logprob, LOWEST_LOGPROB), id=token)
            for token, logprob in ALTERNATIVE.iter_unpack(self.packed)
        ]

    @property
    def entries(self) -> int:
        """How many log probabilities it has, with those of its alternatives."""
        return 1 + len(self.packed) // ALTERNATIVE.size

    @property
    def text(self) -> str:
        return self.content.decode(errors="backslashreplace")

    def as_json(self) -> dict[str, object]:
        """The form that OpenAI's, Ollama's and the Responses API have in common."""
        return self._own_json() | {"top_logprobs": [one._own_json() for one in self.alternatives]}

    def _own_json(self) -> dict[str, object]:
        return {"token": self.text, "logprob": self.logprob, "bytes": list(self.content)}


@dataclass(slots=True)
class Logprobs:
    choice: int
    tokens: list[ScoredToken]


@dataclass(slots=True)
class PromptLogprobs:
    choice: int
    tokens: list[ScoredToken]
    """Every token of the prompt but the first."""


@dataclass(slots=True)
class ChoiceEnd:
    choice: int
    reason: FinishReason
    stop_string: str | None = None


@dataclass(slots=True)
class End:
    """Every choice has ended."""

    stats: RequestStats
    context: list[int] | None = None
    """The request's `context`, followed by this exchange."""


@dataclass(slots=True)
class Error:
    """A failure on its way to another process. Within a process it is raised instead."""

    error: TokenmillError


@dataclass(slots=True)
class Vectors:
    """The result of an `EmbedRequest`."""

    rows: F32
    """[input, dimension]"""
    prompt_tokens: int


@dataclass(slots=True)
class Scores:
    """The result of a `RerankRequest`, which has one class, or of a `ClassifyRequest`."""

    logits: F32
    """[input, class]. They give the order, since large ones have equal scores."""
    scores: NDArray[np.float64]
    labels: list[str]
    prompt_tokens: int


@dataclass(slots=True)
class TokenRows:
    """The result of a `TokensRequest`. The first three lists have an entry for each input."""

    rows: list[F32]
    """[token, dimension or class]"""
    tokens: list[list[int]]
    spans: list[list[tuple[int, int] | None]]
    """Each token's characters in its input, if it has any."""
    labels: list[str]
    """Empty unless the rows are scores."""
    prompt_tokens: int


@dataclass(slots=True)
class Segment:
    """A stretch of speech. The fields are those of OpenAI's, and times are in seconds."""

    seek: int
    """Where its window starts, in hundredths of a second. The last four fields are the window's."""
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(slots=True)
class Transcribed:
    """One more window of a `TranscriptionRequest`'s recording is done."""

    segments: list[Segment]
    language: str | None
    """Its name, once it is known."""
    seconds_done: float
    duration: float


ChoiceEvent = Text | Reasoning | Call | Logprobs | PromptLogprobs | ChoiceEnd
Event = Start | ChoiceEvent | End | Error | Vectors | Scores | TokenRows | Transcribed


@dataclass(slots=True)
class Choice:
    """One choice's share of some events, joined."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    prompt_logprobs: list[ScoredToken] | None = None
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


def join_events(events: Iterable[Event]) -> tuple[list[Choice], RequestStats | None]:
    """The choices in their order, and the statistics if `End` is among the events."""
    choices: dict[int, Choice] = {}
    stats = None
    for event in events:
        if isinstance(event, End):
            stats = event.stats
        elif isinstance(event, ChoiceEvent):
            if event.choice not in choices:
                choices[event.choice] = Choice(event.choice)
            _add(choices[event.choice], event)
    return [choices[index] for index in sorted(choices)], stats


def _add(choice: Choice, event: ChoiceEvent) -> None:
    match event:
        case Text():
            choice.text += event.text
        case Reasoning():
            choice.reasoning += event.text
        case Call() if choice.calls and choice.calls[-1].index == event.index:
            choice.calls[-1].arguments += event.arguments
        case Call():
            choice.calls.append(Call(event.choice, event.index, event.name, event.arguments))
        case Logprobs():
            choice.logprobs += event.tokens
        case PromptLogprobs():
            choice.prompt_logprobs = event.tokens
        case ChoiceEnd():
            choice.finish_reason, choice.stop_string = event.reason, event.stop_string
