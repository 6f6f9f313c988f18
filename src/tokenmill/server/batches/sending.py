"""Sends a job's rows through the server's own routes, as their owner and behind other requests."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from tokenmill.api.openai.endpoints import RERANK
from tokenmill.batch.rows import CHAT_URL, COMPLETIONS_URL, EMBEDDINGS_URL, RERANK_URL, InputRow
from tokenmill.contracts.errors import BadRequestError
from tokenmill.loading.fingerprint import Aspects
from tokenmill.server.batch_records import StoredJob
from tokenmill.server.bodies import read_object
from tokenmill.server.errors import ApiError, as_api_error
from tokenmill.server.middleware.callers import CALLER, Caller
from tokenmill.server.openai import routes as openai_routes
from tokenmill.server.registry.local import LocalModels
from tokenmill.server.responses import routes as responses_routes
from tokenmill.server.service import Service, service_of


async def _rerank(request: Request) -> Response:
    """Unlike the route, a row does not truncate by default: its result has no header to say so."""
    return await openai_routes.pool(request, RERANK, await read_object(request))


ROUTES: dict[str, Callable[[Request], Awaitable[Response]]] = {
    CHAT_URL: openai_routes.create_chat_completion,
    COMPLETIONS_URL: openai_routes.create_completion,
    EMBEDDINGS_URL: openai_routes.create_embeddings,
    RERANK_URL: _rerank,
    "/v1/responses": responses_routes.create_response,
}

PRIORITY = 100
"""Requests have 0 by default, and a lower number runs sooner."""
_FEWEST_AT_ONCE = 16
_POLL_SECONDS = 0.1
_LONGEST_WAIT_TO_LOAD_SECONDS = 300


@dataclass(frozen=True)
class Outcome:
    row: InputRow
    reply: str | ApiError
    fingerprints: list[tuple[str, Aspects]] = field(default_factory=list)
    """The row's model before and after it ran, since it may have been replaced in between."""
    ignored: list[str] = field(default_factory=list)
    """The fields of the row that had no effect."""


class RowSender:
    """All jobs of a server share one sender, whose coroutines run on the server's event loop."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._service: Service = app.state.service
        self._queue = asyncio.Lock()
        self._running = 0
        self._row_ended = asyncio.Event()
        self.most_at_once = _FEWEST_AT_ONCE
        """Enough rows to keep the engines' batches full. Any thread may read it."""

    async def send(self, row: InputRow, job: StoredJob, caller: Caller) -> Outcome:
        endpoint = job.batch.endpoint
        try:
            if row.url not in ("", endpoint):
                raise BadRequestError(f"url is {row.url}, and the job's endpoint is {endpoint}.")
            body = row.body_for(endpoint)
            if job.default_model and body.get("model") in (None, ""):
                body["model"] = job.default_model  # The server may have got others since.
            if type(own := body.get("priority", PRIORITY)) is int:
                body["priority"] = max(own, PRIORITY)
            if endpoint == "/v1/responses":  # Stored rows would evict conversations' responses.
                body.setdefault("store", False)
            request = self._request(endpoint, json.dumps(body).encode(), caller)
            model = service_of(request).model(body.get("model"))
            await self._wait_to_load(model.served_name.entry.name)
            async with self._turn():
                before = await model.call("fingerprint")
                response = await ROUTES[endpoint](request)
                after = await service_of(request).model(model.name).call("fingerprint")
            reply = bytes(response.body).decode()
            ignored = list(filter(None, response.headers.get("x-tokenmill-ignored", "").split(",")))
            return Outcome(row, reply, [(model.name, before), (model.name, after)], ignored)
        except Exception as error:
            return Outcome(row, as_api_error(error))

    def _request(self, path: str, body: bytes, caller: Caller) -> Request:
        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        return Request(scope | {"app": self._app, CALLER: caller}, receive)

    async def _wait_to_load(self, name: str) -> None:
        """A load could evict a model that other requests are using, so it waits for a pause."""
        models, load = self._service.models, self._service.load
        if not isinstance(models, LocalModels):
            return
        deadline = time.monotonic() + _LONGEST_WAIT_TO_LOAD_SECONDS
        while load.in_progress and not models.is_loaded(name) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Priority acts within one engine, and all engines share the cores.

        So while the server has other requests, a row starts only when no other is running.
        """
        batch_size = self._service.models.batch_size
        self.most_at_once = max(_FEWEST_AT_ONCE, batch_size + batch_size // 4)
        async with self._queue:
            while self._running >= (
                1 if self._service.load.total_in_progress else self.most_at_once
            ):
                self._row_ended.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._row_ended.wait(), _POLL_SECONDS)
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._row_ended.set()
