"""What a route may ask of a model, as plain data that can cross to another process."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.api.async_audio import transcribe_async
from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.async_subscription import run_request
from tokenmill.contracts.errors import (
    BadRequestError,
    ContextLengthError,
    GenerationError,
    TokenmillError,
)
from tokenmill.frontend.generation import chat_tokens, check_chat_size
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.prepared import prepare
from tokenmill.frontend.request import Chat, PoolingRequest, Request, TranscriptionRequest
from tokenmill.frontend.request_cost import check_echoed
from tokenmill.frontend.validation import check_text_size
from tokenmill.kv_transfer.microserving import Microserving, PrepRecv, RemoteSend, StartGenerate
from tokenmill.system.offload import offload
from tokenmill.text.messages import Message


@dataclass(frozen=True)
class Tokenize:
    """Gives `Tokens`."""

    input: Chat | str | list[str | int]
    """A list is one prompt of texts and token ids."""
    add_special_tokens: bool = True
    """For a text. In a chat, only the template adds them."""
    parses_control_tokens: bool = field(default=True, kw_only=True)
    with_pieces: bool = field(default=False, kw_only=True)
    is_prompt: bool = field(default=False, kw_only=True)
    """Whether a text or list that is far over the context window is refused."""
    adapter: str | None = None


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    context_window: int
    pieces: dict[int, bytes] | None = None
    """By token id."""


@dataclass(frozen=True)
class Render:
    """Gives a chat's prompt as a text, without the BOS that a completion would add again."""

    chat: Chat
    adapter: str | None = None


@dataclass(frozen=True)
class Detokenize:
    """Gives the text, with control tokens spelled out."""

    tokens: list[int]
    adapter: str | None = None


@dataclass(frozen=True)
class Trace:
    """Gives the trace events of one recent request, or of all."""

    request_id: str | None


Streamed = Request | PoolingRequest | TranscriptionRequest | StartGenerate
"""Work that gives groups of events."""
Command = (
    Tokenize
    | Render
    | Detokenize
    | Trace
    | PrepRecv
    | RemoteSend
    | Literal["load", "fingerprint", "metrics", "reset"]
)
"""Work that gives one value."""


class Arrival:
    """A moment on this process's monotonic clock. It is pickled as an age, since clocks differ."""

    def __init__(self, seconds_ago: float = 0.0) -> None:
        self.time = time.monotonic() - seconds_ago

    def __reduce__(self) -> tuple[object, ...]:
        return Arrival, (time.monotonic() - self.time,)


@dataclass(frozen=True)
class Job:
    work: Streamed | Command
    idle_seconds: float | None = None
    """How long the model is to stay loaded when idle, in place of its own setting."""
    is_whole: bool = False
    """Whether the client gets nothing before the end, so that the job may always start again."""
    size: int = 0
    """The bytes of the request's body, by which large jobs are kept apart from small ones."""
    arrival: Arrival = field(default_factory=Arrival, compare=False, kw_only=True)
    """Latency metrics count from it, so they include a wait for a load or for a replica."""


async def perform(
    engine: AsyncEngine, job: Job, microserving: Microserving | None = None
) -> AsyncGenerator[Any]:
    """Yields a request's groups of events, or a command's one value."""
    work, streams = job.work, not job.is_whole
    if isinstance(work, StartGenerate):
        assert microserving is not None
        groups = microserving.start_generate(work, streams)
    elif isinstance(work, TranscriptionRequest):
        groups = transcribe_async(engine._slot, work)
    elif isinstance(work, Request | PoolingRequest):
        groups = run_request(engine._slot, work, streams, size=job.size, arrived=job.arrival.time)
    else:
        yield await _execute(engine, work, job.size, microserving)
        return
    async with contextlib.aclosing(groups):
        async for events in groups:
            yield events


async def _execute(
    engine: AsyncEngine, command: Command, size: int, microserving: Microserving | None
) -> Any:
    match command:
        case Tokenize():
            return await offload(size, tokenize, engine._slot.get(), command)
        case Render():
            return await offload(size, render, engine._slot.get(), command)
        case Detokenize():
            return await offload(size, detokenize, engine._slot.get(), command)
        case Trace():
            return await asyncio.to_thread(engine.trace, command.request_id)
        case PrepRecv():
            assert microserving is not None
            return await microserving.prep_recv(command)
        case RemoteSend():
            assert microserving is not None
            return await microserving.remote_send(command)
        case "load":
            return await asyncio.to_thread(engine.check)
        case "fingerprint":
            return await asyncio.to_thread(lambda: engine._slot.fingerprint.aspects)
        case "metrics":
            return await engine.metrics()
        case "reset":
            return await asyncio.to_thread(engine.reset)


def tokenize(model: LoadedModel, command: Tokenize) -> Tokens:
    model = model.named(command.adapter)
    if isinstance(command.input, Chat):
        ids = chat_tokens(model, command.input)
    else:
        ids = _tokens_of_parts(model, command)
    if not command.with_pieces:
        return Tokens(ids, model.context_window)
    pieces = {token: model.tokenizer.token_bytes(token) for token in set(ids)}
    return Tokens(ids, model.context_window, pieces)


def _tokens_of_parts(model: LoadedModel, command: Tokenize) -> list[int]:
    assert not isinstance(command.input, Chat)
    parts = [command.input] if isinstance(command.input, str) else command.input
    window = model.context_window
    if command.is_prompt and (count := sum(1 for one in parts if one != "")) > 2 * window:
        raise ContextLengthError(count - 1, window, ("prompts",), at_least=True)
    check_text_size(sum(len(one) if isinstance(one, str) else 1 for one in parts), "prompts")
    model.sampling.check_tokens((one for one in parts if isinstance(one, int)), ("prompts",))
    ids: list[int] = []
    for index, part in enumerate(parts):
        if isinstance(part, int):
            ids.append(part)
            continue
        if command.is_prompt:
            if len(ids) > 2 * window:
                raise ContextLengthError(len(ids), window, ("prompts",), at_least=True)
            model.tokenizer.refuse_huge(part, window, "prompts")
        is_framed = command.add_special_tokens and index == 0
        if command.parses_control_tokens:
            ids += model.tokenizer.encode(part, is_framed)
        else:
            plain = model.infiller.encode_as_text(part)
            ids += model.framing.frame([plain])[0] if is_framed else plain
    return ids


def render(model: LoadedModel, command: Render) -> str:
    model, chat = model.named(command.adapter), command.chat
    check_chat_size(chat)
    rendered = model.chat_template.prompt(
        chat.messages,
        chat.template_variables,
        chat.tools,
        None,
        chat.continue_final_message,
    )
    opening = model.tokenizer.decode(model.framing.opening(), skip_special_tokens=False)
    return rendered.text.removeprefix(opening)


def detokenize(model: LoadedModel, command: Detokenize) -> str:
    model = model.named(command.adapter)
    lengths: dict[int, int] = {}
    for token in command.tokens:
        if token in lengths:
            continue
        if not model.tokenizer.has(token):
            raise BadRequestError.at("tokens", f": the tokenizer has no token {token}.")
        lengths[token] = len(model.tokenizer.token_bytes(token))
    check_echoed(sum(lengths[token] for token in command.tokens), "tokens")
    return model.tokenizer.decode(command.tokens, skip_special_tokens=False)


def warm_up_grammars(engine: AsyncEngine) -> None:
    """Index the vocabulary, which the first request with a schema or tools would wait for."""
    # The tokenizer may be one that cannot be constrained, or the engine may have ended.
    with contextlib.suppress(TokenmillError):
        model = engine._slot.get()
        if model.plan.task == "generate":
            model.grammars.index()


async def warm_up(engine: AsyncEngine) -> None:
    """Build what every request needs and is built on first use."""
    # A model may not generate, or lack a chat template.
    with contextlib.suppress(BadRequestError, GenerationError):
        await engine.completions.create(prompt=[0], max_tokens=1)
    with contextlib.suppress(BadRequestError, GenerationError):
        # Not computed, since a template's own system prompt may take a large model many seconds.
        chat = Chat([Message("user", ["Hello"])])
        await asyncio.to_thread(prepare, engine._slot.get(), Request(chat))
    await asyncio.to_thread(engine.reset)
