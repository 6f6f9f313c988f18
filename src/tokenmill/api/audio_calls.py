"""What the synchronous and the asynchronous calls for speech share."""

import io
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, Any

from tokenmill.api.openai.audio import (
    AudioBody,
    Transcription,
    TranscriptionChunk,
    TranscriptWriter,
    transcription_request,
)
from tokenmill.api.openai.schema import parse
from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.events import Event, Start, Transcribed

logger = logging.getLogger(__name__)

AudioContent = str | os.PathLike[str] | bytes | IO[bytes]
AudioFile = AudioContent | tuple[str | None, AudioContent] | tuple[str | None, AudioContent, str]
"""A path, a file's bytes or an open file. As in the openai package, a tuple has it second."""
OnProgress = Callable[[float, float], None]
"""Takes the seconds of the recording that are done, and its duration."""


class AudioCall:
    """Creating one validates the arguments and opens the file."""

    def __init__(self, arguments: Mapping[str, Any], translates: bool) -> None:
        options = dict(arguments)
        file = options.pop("file", None)
        self._on_progress: OnProgress | None = options.pop("on_progress", None)
        self._body = parse(AudioBody, options)
        self.streams = bool(self._body.get("stream"))
        self._writer = TranscriptWriter(translates)
        with ExitStack() as files:
            self.request = transcription_request(self._body, _open(file, files), translates)
            self.close = files.pop_all().close

    def add(self, events: Sequence[Event]) -> list[TranscriptionChunk]:
        for event in events:
            if isinstance(event, Start) and event.truncated_tokens:
                message = "The prompt is too long, so its first %d tokens have no effect."
                logger.warning(message, event.truncated_tokens)
            elif isinstance(event, Transcribed) and self._on_progress is not None:
                self._on_progress(event.seconds_done, event.duration)
        return self._writer.add(events)

    def whole(self) -> Transcription | str:
        return self._writer.whole(self._body.get("response_format"))


def _open(file: Any, files: ExitStack) -> IO[bytes]:
    if isinstance(file, tuple) and len(file) > 1:
        file = file[1]
    if isinstance(file, bytes | bytearray | memoryview):
        return io.BytesIO(file)
    if isinstance(file, str | os.PathLike):
        file = files.enter_context(open(file, "rb"))  # noqa: SIM115
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        problem = " must be a path, bytes, or a file that is open in binary mode."
        raise BadRequestError.at("file", problem)
    if not (hasattr(file, "seekable") and file.seekable()):  # A recording may be read twice.
        pipe, file = file, files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, file)
    opened: IO[bytes] = file
    return opened
