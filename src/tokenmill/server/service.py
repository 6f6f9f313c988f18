"""What the routes share."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from tokenmill.api.facts import ModelFacts
from tokenmill.api.results import Usage
from tokenmill.server.admission import Load
from tokenmill.server.bodies import Json
from tokenmill.server.chunks import ChunkStream, refuse_aborted
from tokenmill.server.models.directory import Directory, Offer
from tokenmill.server.models.jobs import GENERATION_REQUESTS, Job, Operation
from tokenmill.server.request_log import note
from tokenmill.server.responses.store import ResponseStore
from tokenmill.server.settings import ServerSettings


class Service:
    def __init__(self, models: Directory, settings: ServerSettings) -> None:
        self.models = models
        self.settings = settings
        self.load = Load(lambda: models.batch_size + self.settings.max_queue)
        self.responses = ResponseStore()

    def model(self, name: object, idle_seconds: float | None = None) -> "ServedModel":
        return ServedModel(self, self.models.find(name), idle_seconds)


@dataclass(frozen=True)
class ServedModel:
    """A model as one request has named it."""

    _service: Service = field(repr=False)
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
        stream: ChunkStream[Any] = ChunkStream(models.run(name, job))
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
        return Job(operation, named, self.idle_seconds, is_whole)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def note_usage(request: Request, usage: Usage) -> None:
    note(
        request,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens,
        completion_tokens=usage.completion_tokens,
    )
