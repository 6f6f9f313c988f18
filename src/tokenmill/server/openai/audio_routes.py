"""Transcriptions and translations of speech."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import IO, Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tokenmill.api.openai.audio import (
    AudioBody,
    AudioFormat,
    Transcription,
    TranscriptionVerbose,
    TranscriptWriter,
    transcription_request,
)
from tokenmill.catalog.summary import summary_if_readable
from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.events import Event
from tokenmill.frontend.validation import type_adapter, validate
from tokenmill.server.bodies import Json, json_response, report_ignored, split_known
from tokenmill.server.errors import ApiError
from tokenmill.server.event_stream import EventStream, openai_error_event, sse, with_failure
from tokenmill.server.middleware.request_log import note
from tokenmill.server.openapi import described
from tokenmill.server.registry.base import ModelRegistry
from tokenmill.server.service import CallerService, ReplyStream, ServedModel, service_of
from tokenmill.server.uploads import Upload

router = APIRouter(tags=["OpenAI"])

# Many programs always ask for one of these.
_OPENAI_MODELS = ("whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe")
# Fields of OpenAI and of other servers that would change the result, with their value when off.
_UNSUPPORTED = {
    "include": "",
    "known_speaker_names": "",
    "known_speaker_references": "",
    "chunking_strategy[type]": "",
    "to_language": "",
    "hotwords": "",
    "word_timestamps": "false",
    "translate": "false",
    "diarize": "false",
    "beam_size": "1",
}


def _described() -> dict[str, Any]:
    fields = type_adapter(AudioBody).json_schema()["properties"]
    file = {"file": {"type": "string", "format": "binary"}}
    schema = {"type": "object", "required": ["file"], "properties": file | fields}
    body = {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    route = described(None, TranscriptionVerbose | Transcription, streams=True)
    route["responses"][200]["content"]["text/plain"] = {}
    return route | {"openapi_extra": {"requestBody": body}}


@router.post("/v1/audio/transcriptions", **_described())
async def create_transcription(request: Request) -> Response:
    """Transcribe a recording in the language that is spoken."""
    return await _answer(request, translates=False)


@router.post("/v1/audio/translations", **_described())
async def create_translation(request: Request) -> Response:
    """Translate a recording into English text."""
    return await _answer(request, translates=True)


async def _answer(request: Request, translates: bool) -> Response:
    with ExitStack() as files:
        file = files.enter_context(tempfile.TemporaryFile())
        upload = Upload(file)
        await upload.receive(request)
        if upload.filename is None:
            raise BadRequestError.at("file", " is needed: the recording, as a part of the form.")
        return await _transcribe(request, _form_fields(upload), file, translates, files)


async def _transcribe(
    request: Request, given: Json, file: IO[bytes], translates: bool, files: ExitStack
) -> Response:
    """A stream takes over `files`."""
    service = service_of(request)
    fields, ignored = split_known(given, AudioBody.__annotations__.keys() - {"request_id"})
    body = validate(AudioBody, fields)
    work = transcription_request(body, file, translates)
    work = replace(work, most_seconds=limits.MAX_AUDIO_SECONDS)
    model = await _find_model(service, body.get("model"))
    headers, writer = report_ignored(request, ignored), TranscriptWriter(translates)
    note(request, id=work.id)
    if not body.get("stream"):
        events = await model.reply(work, lambda path: path)
        return await asyncio.to_thread(_whole, writer, events, body.get("response_format"), headers)
    stream = await model.stream(work, lambda path: path)
    chunks = _chunks(stream, writer)
    chunks = with_failure(request, chunks, openai_error_event)
    close = partial(_close, stream, files.pop_all())
    return EventStream(chunks, close, service.settings.keep_alive_seconds, headers)


def _form_fields(upload: Upload) -> Json:
    """A form sends each item of a list under the list's name, with or without `[]`."""
    fields: Json = {}
    for part, value in upload.fields:
        name = part.removesuffix("[]")
        try:
            text = value.decode()
        except UnicodeDecodeError:
            raise BadRequestError.at(name, " must be UTF-8.") from None
        if not text:
            continue
        if name in _UNSUPPORTED:
            if text.lower() != _UNSUPPORTED[name]:
                raise BadRequestError.at(name, " is not supported.")
        elif name == "timestamp_granularities":
            fields.setdefault(name, []).append(text)
        else:
            fields[name] = text
    return fields


async def _find_model(service: CallerService, name: str | None) -> ServedModel:
    """Rescans for new models itself. `FreshModels` skips uploads, since it buffers the body."""
    await service.models.notice_changes()
    try:
        return service.model(name)
    except ApiError:
        await service.models.rescan()
    try:
        return service.model(name)
    except ApiError:
        if name not in _OPENAI_MODELS:
            raise
        if len(names := await asyncio.to_thread(_speech_models, service.models)) != 1:
            raise
        return service.model(names[0])


def _speech_models(models: ModelRegistry) -> list[str]:
    """The served models that are known to transcribe, without downloading or loading any."""
    names = []
    for name in list(models.entries):
        if (facts := models.facts.get(name)) is not None:
            if facts.use == "transcribe":
                names.append(name)
        else:
            summary = summary_if_readable(models.stored_model(name))
            if summary is not None and summary.family == "whisper":
                names.append(name)
    return names


def _whole(
    writer: TranscriptWriter,
    events: list[Event],
    format: AudioFormat | None,
    headers: dict[str, str],
) -> Response:
    writer.add(events)
    if isinstance(result := writer.whole(format), str):
        return PlainTextResponse(result, headers=headers)
    return json_response(result, headers)


async def _chunks(stream: ReplyStream, writer: TranscriptWriter) -> AsyncGenerator[str]:
    async for events in stream:
        for chunk in writer.add(events):
            yield sse(chunk.model_dump_json())
    yield sse("[DONE]")


async def _close(stream: ReplyStream, files: ExitStack) -> None:
    with files:
        await stream.aclose()
