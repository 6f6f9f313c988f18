"""OpenAI's transcriptions and translations: the arguments, the results, and subtitles."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from math import ceil
from typing import IO, Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from tokenmill.api.openai.results import Result
from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.events import End, Event, Segment, Transcribed
from tokenmill.frontend.request import TranscriptionRequest, new_request_id

TextFormat = Literal["text", "srt", "vtt"]
AudioFormat = Literal["json", "verbose_json", "text", "srt", "vtt"]
_MOST_PROMPT_CHARACTERS = 2**15


class AudioOptions(TypedDict, total=False):
    model: Annotated[str | None, Field(description="The model to use.")]
    language: Annotated[
        str | None,
        Field(
            description="The spoken language, as a code such as de, a locale or an English name. "
            "By default, detected."
        ),
    ]
    prompt: Annotated[
        Annotated[str, Field(max_length=_MOST_PROMPT_CHARACTERS)] | None,
        Field(description="Text whose spellings and style the model should follow."),
    ]
    temperature: Annotated[
        Annotated[float, Field(ge=0, le=2)] | None,
        Field(description="The sampling temperature. 0 is greedy. By default, 0."),
    ]
    seed: Annotated[
        Annotated[int, Field(ge=-(2**63), lt=2**64)] | None,
        Field(description="Makes sampling repeatable. By default, 0."),
    ]
    priority: Annotated[
        Annotated[int, Field(ge=-(2**31), lt=2**31)] | None,
        Field(description="Requests with a lower number run sooner. By default, 0."),
    ]
    request_id: Annotated[
        str | None,
        Field(description="An id for the request, which abort() takes. By default, random."),
    ]
    timestamp_granularities: Annotated[
        list[Literal["segment", "word"]] | None,
        Field(description="Only segment is supported. Times for each word are refused."),
    ]
    chunking_strategy: Annotated[
        Literal["auto"] | None,
        Field(description="Accepted for OpenAI's clients, and only with the value auto."),
    ]


class AudioBody(AudioOptions, total=False):
    response_format: Annotated[
        AudioFormat | None,
        Field(
            description="The format of the transcript. verbose_json has the segments with their "
            "times. By default, json."
        ),
    ]
    stream: Annotated[
        bool | None, Field(description="Sends each segment as soon as it is transcribed.")
    ]


class DurationUsage(Result):
    type: Literal["duration"] = "duration"
    seconds: int


class Transcription(Result):
    text: str
    usage: DurationUsage


class TranscriptionSegment(Result):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class TranscriptionVerbose(Transcription):
    task: Literal["transcribe", "translate"]
    language: str
    """The text's, such as "german". It is empty if none was given and nothing was said."""
    duration: float
    segments: list[TranscriptionSegment]


class TranscriptionDelta(Result):
    type: Literal["transcript.text.delta"] = "transcript.text.delta"
    delta: str
    """One segment. `start` and `end` are its times, which OpenAI does not send."""
    start: float
    end: float


class TranscriptionDone(Result):
    type: Literal["transcript.text.done"] = "transcript.text.done"
    text: str


TranscriptionChunk = TranscriptionDelta | TranscriptionDone


def transcription_request(
    body: AudioBody, file: IO[bytes], translates: bool
) -> TranscriptionRequest:
    if "word" in (body.get("timestamp_granularities") or ()):
        problem = ": times for each word are not supported. Ask for segment."
        raise BadRequestError.at("timestamp_granularities", problem)
    if body.get("stream") and (format := body.get("response_format")) not in (None, "json", "text"):
        raise BadRequestError.at(
            "stream", " needs the ", ("response_format",), f" json or text, not {format}."
        )
    return TranscriptionRequest(
        file,
        translates=translates,
        language=body.get("language"),
        prompt=body.get("prompt") or "",
        temperature=body.get("temperature") or 0.0,
        seed=body.get("seed") or 0,
        priority=body.get("priority") or 0,
        id=body.get("request_id") or new_request_id("transcription"),
    )


class TranscriptWriter:
    """Gathers a transcription's events, for a stream or for the whole result."""

    def __init__(self, translates: bool) -> None:
        self._translates = translates
        self._segments: list[Segment] = []
        self._language = ""
        self._duration = 0.0

    def add(self, events: Iterable[Event]) -> list[TranscriptionChunk]:
        """Returns their chunks, whose deltas join into the whole text."""
        chunks: list[TranscriptionChunk] = []
        for event in events:
            if isinstance(event, End):
                chunks.append(TranscriptionDone(text=self._text))
            elif isinstance(event, Transcribed):
                self._language, self._duration = event.language or "", event.duration
                for one in event.segments:
                    text = one.text if self._segments else one.text.lstrip()
                    chunks.append(TranscriptionDelta(delta=text, start=one.start, end=one.end))
                    self._segments.append(one)
        return chunks

    def whole(self, format: AudioFormat | None) -> Transcription | str:
        usage = DurationUsage(seconds=ceil(self._duration))
        match format:
            case "text":
                return self._text and f"{self._text}\n"
            case "srt":
                return _srt(self._segments)
            case "vtt":
                return _vtt(self._segments)
            case "verbose_json":
                numbered = enumerate(self._segments)
                return TranscriptionVerbose(
                    text=self._text,
                    usage=usage,
                    task="translate" if self._translates else "transcribe",
                    language="english" if self._translates else self._language,
                    duration=self._duration,
                    segments=[TranscriptionSegment(id=id_, **asdict(one)) for id_, one in numbered],
                )
        return Transcription(text=self._text, usage=usage)

    @property
    def _text(self) -> str:
        return "".join(segment.text for segment in self._segments).lstrip()


def _srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_cue_text(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def _vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_times(segment, '.')}\n{html.escape(_cue_text(segment), quote=False)}\n\n"
        for segment in segments
    )


def _cue_text(segment: Segment) -> str:
    """One line, since an empty one would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(1000 * time), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
