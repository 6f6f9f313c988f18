"""What the routes share."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from tokenmill.api.facts import ModelFacts
from tokenmill.api.results import Usage
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.admission import Load
from tokenmill.server.bodies import Json
from tokenmill.server.callers import caller_of
from tokenmill.server.chunks import ChunkStream, refuse_aborted
from tokenmill.server.models.directory import Directory, Offer
from tokenmill.server.models.jobs import GENERATION_REQUESTS, Job, Operation
from tokenmill.server.request_log import note_more
from tokenmill.server.responses.store import ResponseStore
from tokenmill.server.settings import NO_KEY_NAME, ServerSettings

_EVERYONE = "everyone"
_POOLED = ("embed", "rerank", "classify")


class Service:
    def __init__(self, models: Directory, settings: ServerSettings) -> None:
        self.models = models
        self.settings = settings
        self.load = Load(lambda: models.batch_size + self.settings.max_queue)
        self.responses = ResponseStore()


class CallerService:
    """The service as one request sees it. Routes reach models only through this."""

    def __init__(self, service: Service, request: Request) -> None:
        self.models = service.models
        self.settings = service.settings
        self.load = service.load
        self.responses = service.responses
        self._request = request
        self._caller = caller_of(request)

    def model(self, name: object, idle_seconds: float | None = None) -> "ServedModel":
        return ServedModel(self, self.models.find(name), idle_seconds)

    @property
    def response_owner(self) -> str:
        return _EVERYONE if "responses" in self.settings.share else self._caller.identity

    def salted(self, arguments: Json) -> Json:
        """The salt roots the pages' keys in every tier, in transfers and in prefix routing.

        A request's own salt follows its owner's name, so it cannot reach another's pages.
        """
        given = arguments.get("cache_salt")
        if not isinstance(given, str | None):
            raise BadRequestError("cache_salt: Input should be a valid string.", "cache_salt")
        is_shared = "prefix-cache" in self.settings.share
        if is_shared and not given:  # These are the pages that `chat` and `Engine` use too.
            return arguments
        owner = _EVERYONE if is_shared else self._caller.identity
        return arguments | {"cache_salt": f"{owner}:{given or ''}"}

    def count_usage(self, usage: Usage) -> None:
        self.count(
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )

    def count(self, **tokens: int) -> None:
        """In the request's log line, and in the metrics of its key."""
        note_more(self._request, tokens)
        for kind, count in tokens.items():
            self.load.tokens[self._caller.key_name or NO_KEY_NAME, kind] += count


@dataclass(frozen=True)
class ServedModel:
    """A model as one request has named it."""

    _service: CallerService = field(repr=False)
    offer: Offer
    idle_seconds: float | None

    @property
    def name(self) -> str:
        return self.offer.name

    async def describe(self) -> ModelFacts:
        facts = await self._service.models.describe(self.offer.entry.name)
        return facts.of_adapter(self.offer.adapter)

    async def call(self, operation: Operation, arguments: Json | None = None) -> Any:
        job = self._job(operation, arguments or {}, is_whole=True)
        results = self._service.models.run(self.offer.entry.name, job)
        async with contextlib.aclosing(results):
            result = await anext(results)
        if operation in GENERATION_REQUESTS:
            refuse_aborted(result)
            self._service.count_usage(result.usage)
        elif operation in _POOLED:
            self._service.count(prompt_tokens=result.usage.prompt_tokens)
        return result

    async def stream(
        self,
        operation: Operation,
        arguments: Json,
        is_patient: bool = False,
        is_whole: bool = False,
    ) -> ChunkStream[Any]:
        """The chunks, with the usage last. With `is_whole`, the client gets them joined.

        Otherwise, unless `is_patient`, it returns during a slow start, so keep-alives can flow.
        """
        models, name = self._service.models, self.offer.entry.name
        waits = is_patient or is_whole
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        job = self._job(operation, arguments | streamed, is_whole)
        stream: ChunkStream[Any] = ChunkStream(models.run(name, job), self._service.count_usage)
        try:
            await stream.wait_for_start(
                None if waits else self._service.settings.keep_alive_seconds
            )
        except BaseException:
            await stream.aclose()
            raise
        return stream

    def _job(self, operation: Operation, arguments: Json, is_whole: bool) -> Job:
        generates = operation in GENERATION_REQUESTS
        named = arguments | {"model": self.offer.adapter if generates else self.name}
        if generates:
            named = self._service.salted(named)
        return Job(operation, named, self.idle_seconds, is_whole)


def service_of(request: Request) -> CallerService:
    return CallerService(request.app.state.service, request)
