"""What the routes share."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.requests import HTTPConnection

from tokenmill.api.facts import ModelFacts
from tokenmill.contracts.errors import FieldNames, FieldPath, reported_as
from tokenmill.frontend.events import ChoiceEnd, End, Event, Scores, Start, TokenRows, Vectors
from tokenmill.frontend.request import PoolingRequest, Request, TranscriptionRequest
from tokenmill.kv_transfer.microserving import PrepRecv, RemoteSend, StartGenerate
from tokenmill.server.batch_store import BatchStore
from tokenmill.server.bodies import body_size
from tokenmill.server.errors import ApiError
from tokenmill.server.middleware.admission import Load
from tokenmill.server.middleware.callers import caller_of, is_owner
from tokenmill.server.middleware.request_log import note_more, tell
from tokenmill.server.registry.base import ModelRegistry, ServedName
from tokenmill.server.registry.jobs import Command, Detokenize, Job, Render, Streamed, Tokenize
from tokenmill.server.response_store import ResponseStore
from tokenmill.server.settings import ADMIN_KEY_NAME, NO_KEY_NAME, ServerSettings

_EVERYONE = "everyone"
_ENDINGS = (ChoiceEnd, End, Vectors, Scores, TokenRows)


class Service:
    def __init__(self, models: ModelRegistry, settings: ServerSettings) -> None:
        self.models = models
        self.settings = settings
        self.load = Load(lambda: models.batch_size + self.settings.max_queue)
        self.responses = ResponseStore()
        self.batches = BatchStore(lambda: self.settings)
        self.url: str | None = None
        """Set once the server listens."""


class CallerService:
    """The service as one request sees it. Routes reach models only through this."""

    def __init__(self, service: Service, request: HTTPConnection) -> None:
        self.models = service.models
        self.settings = service.settings
        self.load = service.load
        self.responses = service.responses
        self._request = request
        self._caller = caller_of(request)

    def model(self, name: object, idle_seconds: float | None = None) -> "ServedModel":
        return ServedModel(self, self.models.find(name), idle_seconds)

    @property
    def body_size(self) -> int:
        return body_size(self._request)

    @property
    def shows_timings(self) -> bool:
        return self.settings.enable_debug or is_owner(self._request.scope)

    @property
    def response_owner(self) -> str:
        return _EVERYONE if "responses" in self.settings.share else self._caller.identity

    def salted(self, salt: str) -> str:
        """The request's cache salt, made private to its caller.

        The salt roots the pages' keys in every tier, in transfers and in prefix routing.
        A request's own salt follows its owner's name, so it cannot reach another's pages.
        """
        is_shared = "prefix-cache" in self.settings.share
        if is_shared and not salt:  # These are the pages that `chat` and `Engine` use too.
            return salt
        return f"{_EVERYONE if is_shared else self._caller.identity}:{salt}"

    def check_priority(self, priority: int | None) -> None:
        """A negative priority pre-empts other callers, so with several keys it is the admin's."""
        is_admin = self._caller.key_name == ADMIN_KEY_NAME or is_owner(self._request.scope)
        if (priority or 0) < 0 and len(self.settings.named_keys) > 1 and not is_admin:
            message = (
                "On a server with several API keys, a priority below 0 needs the admin key. "
                "Give less urgent requests a priority above 0 instead."
            )
            raise ApiError(403, message, code="priority_not_allowed", param="priority")

    def report(self, start: Start) -> None:
        """Tell the client and the log what the model does not get to see."""
        if start.ignored:
            tell(self._request, "ignored", ",".join(start.ignored))
        if start.truncated_tokens:
            tell(self._request, "truncated_tokens", start.truncated_tokens)
        if start.truncated_messages:
            tell(self._request, "truncated_messages", start.truncated_messages)

    def count(self, **tokens: int) -> None:
        """Count tokens in the request's log line, and in the metrics of its key."""
        note_more(self._request, tokens)
        for kind, count in tokens.items():
            self.load.tokens[self._caller.key_name or NO_KEY_NAME, kind] += count


def _same_name(path: FieldPath) -> FieldPath:
    return path


@dataclass(frozen=True)
class ServedModel:
    """A model as one request has named it."""

    _service: CallerService = field(repr=False)
    served_name: ServedName
    idle_seconds: float | None

    @property
    def name(self) -> str:
        return self.served_name.name

    def truncates(self, asked: bool | None, is_usual: bool) -> bool:
        """Whether long inputs are cut: as the request says, else its model, else its API."""
        choices = (asked, self.served_name.entry.defaults.get("truncate"), is_usual)
        return next(choice for choice in choices if choice is not None)

    async def describe(self) -> ModelFacts:
        facts = await self._service.models.describe(self.served_name.entry.name)
        return facts.of_adapter(self.served_name.adapter)

    async def call(self, command: Command, names: FieldNames = _same_name) -> Any:
        """The command's value. Here and below, `names` gives the client's names for errors."""
        async with contextlib.aclosing(self._run(command, is_whole=True)) as results:
            with reported_as(names):
                return await anext(results)

    async def reply(self, work: Streamed, names: FieldNames) -> list[Event]:
        """All events, for a client that gets nothing before the end."""
        stream = await self.stream(work, names, is_whole=True)
        async with contextlib.aclosing(stream):
            return [event async for events in stream for event in events]

    async def stream(
        self,
        work: Streamed,
        names: FieldNames,
        waits_for_start: bool = False,
        is_whole: bool = False,
    ) -> "ReplyStream":
        """The groups of events. With `is_whole`, all that follows `Start` is one group.

        Unless either flag is set, it returns during a slow start, so that keep-alives can flow.
        """
        stream = ReplyStream(self._run(work, is_whole), names, self._service)
        waits = waits_for_start or is_whole
        try:
            await stream.wait_for_start(
                None if waits else self._service.settings.keep_alive_seconds
            )
        except BaseException:
            await stream.aclose()
            raise
        return stream

    def _run(self, work: Streamed | Command, is_whole: bool) -> AsyncGenerator[Any]:
        match work:
            case Request():
                work = self._for_caller(work)
            case PrepRecv() | StartGenerate() | RemoteSend() if work.request is not None:
                work = replace(work, request=self._for_caller(work.request))
            case _ if isinstance(work, PoolingRequest):
                self._service.check_priority(work.priority)
            case TranscriptionRequest():
                self._service.check_priority(work.priority)
                work = replace(work, cache_salt=self._service.salted(work.cache_salt))
            case Tokenize() | Render() | Detokenize():
                work = replace(work, adapter=self.served_name.adapter)
        job = Job(work, self.idle_seconds, is_whole, self._service.body_size)
        return self._service.models.run(self.served_name.entry.name, job)

    def _for_caller(self, request: Request) -> Request:
        self._service.check_priority(request.options.get("priority"))
        salt = self._service.salted(request.cache_salt)
        return replace(request, model=self.served_name.adapter, cache_salt=salt)


class ReplyStream(AsyncIterator[list[Event]]):
    """A reply's groups of events. Whoever has it must close it, also while its model loads."""

    def __init__(
        self, groups: AsyncGenerator[list[Event]], names: FieldNames, service: CallerService
    ) -> None:
        self._groups = groups
        self._count = service.count
        self._report = service.report
        self._start = asyncio.create_task(self._first_group(names))
        self._has_started = False

    async def wait_for_start(self, seconds: float | None) -> None:
        """Raises what is wrong with the request, if that shows in time."""
        done, _ = await asyncio.wait([self._start], timeout=seconds)
        if done:
            self._start.result()

    async def __anext__(self) -> list[Event]:
        if not self._has_started:
            self._has_started = True
            return await self._start
        events = await anext(self._groups)
        for event in events:
            if isinstance(event, _ENDINGS):
                self._note_ending(event)
        return events

    async def aclose(self) -> None:
        self._start.cancel()
        await asyncio.gather(self._start, return_exceptions=True)
        await self._groups.aclose()

    async def _first_group(self, names: FieldNames) -> list[Event]:
        with reported_as(names):
            events = await anext(self._groups)
        for event in events:
            if isinstance(event, Start):
                self._report(event)
        return events

    def _note_ending(self, event: Event) -> None:
        match event:
            case ChoiceEnd(reason="abort"):
                # No dialect's clients know this reason, and they would take the reply for whole.
                message = "The request was aborted by a reset of the engine."
                raise ApiError(503, message, code="aborted")
            case End(stats):
                self._count(
                    prompt_tokens=stats.prompt_tokens,
                    cached_tokens=stats.cached_tokens,
                    completion_tokens=stats.completion_tokens,
                )
            case Vectors() | Scores() | TokenRows():
                self._count(prompt_tokens=event.prompt_tokens)


def service_of(request: HTTPConnection) -> CallerService:
    return CallerService(request.app.state.service, request)
