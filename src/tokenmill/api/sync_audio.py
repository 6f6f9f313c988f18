"""Speech to text for the blocking engine."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, overload

from typing_extensions import Self, Unpack

from tokenmill.api.audio_calls import AudioCall, AudioFile, OnProgress
from tokenmill.api.model_slot import ModelSlot
from tokenmill.api.openai.audio import (
    AudioOptions,
    TextFormat,
    Transcription,
    TranscriptionChunk,
    TranscriptionVerbose,
)
from tokenmill.api.subscription import submit
from tokenmill.frontend.events import Event
from tokenmill.frontend.request import TranscriptionRequest
from tokenmill.frontend.speech.transcriber import Transcriber


def transcribe(slot: ModelSlot, request: TranscriptionRequest) -> Iterator[list[Event]]:
    """The groups of events. The engine works only while the next one is awaited."""
    with slot.pending(request.id) as pending:
        for step in Transcriber(slot.get(), request).steps():
            pending.check()
            if isinstance(step, list):
                if step:
                    yield step
                continue
            with closing(submit(slot, step, pending, streams=False)) as updates:
                for update in updates:
                    step.events(update)


class TranscriptStream(Iterator[TranscriptionChunk]):
    """A transcript's chunks. Closing the stream, or dropping it, ends the work."""

    def __init__(self, groups: Generator[list[TranscriptionChunk], None, None]) -> None:
        self._groups = groups
        self._unread: list[TranscriptionChunk] = []

    def __next__(self) -> TranscriptionChunk:
        while not self._unread:
            self._unread = next(self._groups)
        return self._unread.pop(0)

    def close(self) -> None:
        self._groups.close()
        self._unread.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(frozen=True)
class Transcriptions:
    _slot: ModelSlot
    _translates: bool

    @overload
    def create(
        self,
        *,
        file: AudioFile,
        stream: Literal[True],
        response_format: Literal["json", "text"] = "json",
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> TranscriptStream: ...

    @overload
    def create(
        self,
        *,
        file: AudioFile,
        response_format: Literal["verbose_json"],
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> TranscriptionVerbose: ...

    @overload
    def create(
        self,
        *,
        file: AudioFile,
        response_format: TextFormat,
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> str: ...

    @overload
    def create(
        self,
        *,
        file: AudioFile,
        response_format: Literal["json"] = "json",
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> Transcription: ...

    def create(self, **arguments: Any) -> Transcription | str | TranscriptStream:
        """The text of a recording."""
        call = AudioCall(arguments, self._translates)
        groups = self._run(call)
        next(groups)  # Raises whatever is wrong with the request or the recording.
        if call.streams:
            return TranscriptStream(groups)
        for _ in groups:
            pass
        return call.whole()

    def _run(self, call: AudioCall) -> Generator[list[TranscriptionChunk], None, None]:
        with closing(call):
            for events in transcribe(self._slot, call.request):
                yield call.add(events)


@dataclass(frozen=True)
class Audio:
    transcriptions: Transcriptions
    translations: Transcriptions
    """These give English, whatever is spoken."""
