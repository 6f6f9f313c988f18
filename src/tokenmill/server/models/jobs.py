"""What a route may ask of a model, as plain data that can cross to another process."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.api.async_engine import AsyncEngine, AsyncStream
from tokenmill.api.kv_transfer.microserving import Microserving, StartGenerateRequest
from tokenmill.api.options import ChatRequest, CompletionRequest, parse
from tokenmill.contracts.errors import BadRequestError, GenerationError
from tokenmill.server.bodies import Json
from tokenmill.server.models.tokenizing import detokenize, tokenize

Operation = Literal[
    "chat",
    "complete",
    "embed",
    "rerank",
    "classify",
    "tokenize",
    "detokenize",
    "metrics",
    "trace",
    "reset",
    "load",
    "prep_recv",
    "remote_send",
    "start_generate",
]

_OPERATIONS: dict[Operation, Callable[[AsyncEngine, Json], Awaitable[Any]]] = {
    "chat": lambda engine, given: engine.chat.completions.create(**given),
    "complete": lambda engine, given: engine.completions.create(**given),
    "embed": lambda engine, given: engine.embeddings.create(**given),
    "rerank": lambda engine, given: engine.rerank(**given),
    "classify": lambda engine, given: engine.classify(**given),
    "tokenize": lambda engine, given: asyncio.to_thread(tokenize, engine, given),
    "detokenize": lambda engine, given: asyncio.to_thread(detokenize, engine, given),
    "metrics": lambda engine, _: engine.metrics(),
    "trace": lambda engine, given: asyncio.to_thread(engine.trace, given.get("request_id")),
    "reset": lambda engine, _: asyncio.to_thread(engine.reset),
    "load": lambda engine, _: asyncio.to_thread(engine.check),
}

_MICROSERVING: dict[Operation, Callable[[Microserving, Json], Awaitable[Any]]] = {
    "prep_recv": lambda calls, given: calls.prep_recv(given["body"]),
    "remote_send": lambda calls, given: calls.remote_send(given["body"]),
    "start_generate": Microserving.start_generate,
}

GENERATION_REQUESTS: dict[Operation, type] = {
    "chat": ChatRequest,
    "complete": CompletionRequest,
    "start_generate": StartGenerateRequest,
}


@dataclass(frozen=True)
class Job:
    operation: Operation
    arguments: Json = field(default_factory=dict)
    idle_seconds: float | None = None
    """How long the model is to stay loaded when idle, in place of its own setting."""
    is_whole: bool = False
    """Whether the client gets nothing before the end, so that the job may always start again."""


def check_job(job: Job) -> None:
    """Raise what is wrong with it for any model, so that none is loaded in vain."""
    if (kind := GENERATION_REQUESTS.get(job.operation)) is not None:
        parse(kind, job.arguments)


async def perform(
    engine: AsyncEngine, job: Job, microserving: Microserving | None = None
) -> AsyncGenerator[Any]:
    """Yields the result. For a stream, that is its prompt's token count, and the chunks follow."""
    if microserving is not None and job.operation in _MICROSERVING:
        result = await _MICROSERVING[job.operation](microserving, job.arguments)
    else:
        result = await _OPERATIONS[job.operation](engine, job.arguments)
    if not isinstance(result, AsyncStream):
        yield result
        return
    async with result:
        yield result.prompt_tokens
        async for chunk in result:
            yield chunk


async def warm_up(engine: AsyncEngine) -> None:
    """Build what is built on first use, so that no request has to wait for it."""
    # A model may lack a chat template, or have a tokenizer that cannot be constrained.
    with contextlib.suppress(BadRequestError, GenerationError):
        await engine.completions.create(
            prompt=[0], max_tokens=1, response_format={"type": "json_object"}
        )
    with contextlib.suppress(BadRequestError, GenerationError):
        messages = [{"role": "user", "content": "Hello"}]
        await engine.chat.completions.create(messages=messages, max_tokens=1)
    await asyncio.to_thread(engine.reset)
