"""Speech to text for asyncio. Decoding stays off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any, Literal, overload

from typing_extensions import Self, Unpack

from tokenmill.api.async_subscription import submit_async
from tokenmill.api.audio_calls import AudioCall, AudioFile, OnProgress
from tokenmill.api.model_slot import ModelSlot, prefill_here
from tokenmill.api.openai.audio import (
    AudioOptions,
    TextFormat,
    Transcription,
    TranscriptionChunk,
    TranscriptionVerbose,
)
from tokenmill.frontend.events import Event
from tokenmill.frontend.request import TranscriptionRequest
from tokenmill.frontend.speech.transcriber import Transcriber


async def transcribe_async(
    slot: ModelSlot, request: TranscriptionRequest
) -> AsyncGenerator[list[Event]]:
    """The groups of events. The engine works only while the next one is awaited."""
    with slot.pending(request.id) as pending:
        steps = (await asyncio.to_thread(Transcriber, slot.get(), request)).steps()
        while (step := await asyncio.to_thread(next, steps, None)) is not None:
            pending.check()
            if isinstance(step, list):
                if step:
                    yield step
                continue
            with closing(await submit_async(slot, step, pending, False, prefill_here)) as updates:
                async for update in updates:
                    step.events(update)


class AsyncTranscriptStream(AsyncIterator[TranscriptionChunk]):
    """A transcript's chunks. Closing the stream, or dropping it, ends the work."""

    def __init__(self, groups: AsyncGenerator[list[TranscriptionChunk]]) -> None:
        self._groups = groups
        self._unread: list[TranscriptionChunk] = []

    async def __anext__(self) -> TranscriptionChunk:
        while not self._unread:
            self._unread = await anext(self._groups)
        return self._unread.pop(0)

    async def aclose(self) -> None:
        await self._groups.aclose()
        self._unread.clear()

    close = aclose  # The openai package's name for it.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


@dataclass(frozen=True)
class AsyncTranscriptions:
    _slot: ModelSlot
    _translates: bool

    @overload
    async def create(
        self,
        *,
        file: AudioFile,
        stream: Literal[True],
        response_format: Literal["json", "text"] = "json",
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> AsyncTranscriptStream: ...

    @overload
    async def create(
        self,
        *,
        file: AudioFile,
        response_format: Literal["verbose_json"],
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> TranscriptionVerbose: ...

    @overload
    async def create(
        self,
        *,
        file: AudioFile,
        response_format: TextFormat,
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> str: ...

    @overload
    async def create(
        self,
        *,
        file: AudioFile,
        response_format: Literal["json"] = "json",
        on_progress: OnProgress | None = None,
        **options: Unpack[AudioOptions],
    ) -> Transcription: ...

    async def create(self, **arguments: Any) -> Transcription | str | AsyncTranscriptStream:
        """The text of a recording."""
        call = await asyncio.to_thread(AudioCall, arguments, self._translates)
        groups = self._run(call)
        await anext(groups)  # Raises whatever is wrong with the request or the recording.
        if call.streams:
            return AsyncTranscriptStream(groups)
        async for _ in groups:
            pass
        return call.whole()

    async def _run(self, call: AudioCall) -> AsyncGenerator[list[TranscriptionChunk]]:
        with closing(call):
            async with aclosing(transcribe_async(self._slot, call.request)) as groups:
                async for events in groups:
                    yield call.add(events)


@dataclass(frozen=True)
class AsyncAudio:
    transcriptions: AsyncTranscriptions
    translations: AsyncTranscriptions
    """These give English, whatever is spoken."""
