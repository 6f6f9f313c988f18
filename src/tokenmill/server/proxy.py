"""The server of `tokenmill router`, which hands each request to the least busy endpoint."""

import contextlib
import logging
import socket
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

import httpx
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.contracts.errors import EngineDeadError
from tokenmill.server.app import answer_with_error, middleware
from tokenmill.server.bodies import NOTICE_HEADERS, json_response
from tokenmill.server.bounded_server import BoundedServer, url_of
from tokenmill.server.child_process import ChildServer
from tokenmill.server.errors import RETRY_SOON, ApiError
from tokenmill.server.event_stream import EventStream, openai_error_event, with_failure
from tokenmill.server.middleware.admission import Load
from tokenmill.server.middleware.callers import ON_BEHALF_HEADER, caller_of
from tokenmill.server.middleware.request_log import note
from tokenmill.server.registry.disaggregation import peer_client
from tokenmill.server.settings import ServerSettings
from tokenmill.server.unknown_paths import UnknownPaths
from tokenmill.system.sockets import run_event_loop

logger = logging.getLogger(__name__)

FORWARDED_ROUTES = (
    ("POST", "/v1/completions"),
    ("POST", "/v1/chat/completions"),
    ("GET", "/v1/models"),
)

# Each endpoint bounds its own queue. This bounds the bodies that the router holds.
_REQUESTS_AN_ENDPOINT = 512
_REQUEST_HEADERS = (b"authorization", b"x-api-key", b"content-type")
_RESPONSE_HEADERS = ("retry-after", *NOTICE_HEADERS)


@dataclass(eq=False)
class Endpoint:
    server: ChildServer
    is_prefill: bool = False
    """A prefill endpoint answers requests only when no other endpoint can."""
    open_requests: int = 0
    has_ended: bool = False


class Proxy(BoundedServer):
    def __init__(self, endpoints: Sequence[Endpoint], settings: ServerSettings) -> None:
        routes = [Route(path, self._forward, methods=[method]) for method, path in FORWARDED_ROUTES]
        routes.append(Route("/health", self._health))
        load = Load(lambda: _REQUESTS_AN_ENDPOINT * len(endpoints))
        app = Starlette(
            routes=routes,
            middleware=middleware(settings, load),
            exception_handlers={HTTPException: answer_with_error, 404: UnknownPaths(routes)},
        )
        super().__init__(
            app,
            load,
            settings.client_timeout_seconds,
            round(settings.drain_seconds),
            descriptors_a_request=2,  # One more for the connection to its endpoint.
        )
        self._endpoints = endpoints
        self._settings = settings
        self._client = peer_client()

    def run_on(self, listener: socket.socket) -> None:
        """Serve until a signal. Raises EngineDeadError if every endpoint has ended."""
        listener.listen()
        logger.info("listening on %s", url_of(listener))
        run_event_loop(self.serve([listener]))
        if not self._live() and not self.should_exit:
            raise EngineDeadError("Every endpoint has ended.")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Note the signal. Uvicorn's handler would raise it again before the endpoints stop."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def on_tick(self, counter: int) -> bool:
        for endpoint in self._live():
            if not endpoint.server.is_running:
                logger.error("The endpoint %s has ended.", endpoint.server.base_url)
                endpoint.has_ended = True
        return await super().on_tick(counter) or not self._live()

    def _live(self) -> list[Endpoint]:
        return [endpoint for endpoint in self._endpoints if not endpoint.has_ended]

    async def _health(self, request: Request) -> Response:
        return json_response({"status": "ok", "endpoints": len(self._live())})

    async def _forward(self, request: Request) -> Response:
        """Until the client has been sent something, a lost endpoint's request goes to the next."""
        body = await request.body()
        for endpoint in sorted(self._live(), key=lambda one: (one.is_prefill, one.open_requests)):
            note(request, endpoint=endpoint.server.base_url)
            try:
                return await self._ask(endpoint, request, body)
            except httpx.TransportError as error:
                logger.warning("The endpoint %s is lost: %r", endpoint.server.base_url, error)
        raise ApiError(503, "No endpoint answers.", code="no_endpoint", headers=RETRY_SOON)

    async def _ask(self, endpoint: Endpoint, request: Request, body: bytes) -> Response:
        url = endpoint.server.base_url + request.url.path
        headers = [pair for pair in request.headers.raw if pair[0] in _REQUEST_HEADERS]
        headers.append((ON_BEHALF_HEADER.encode(), caller_of(request).identity.encode()))
        forwarded = self._client.build_request(request.method, url, content=body, headers=headers)
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.enter_context(_counted(endpoint))
            answer = await self._client.send(forwarded, stream=True)
            cleanup.push_async_callback(answer.aclose)
            kept = {
                name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers
            }
            kind = answer.headers.get("content-type", "")
            if not kind.startswith("text/event-stream"):
                return Response(await answer.aread(), answer.status_code, kept, kind)
            events = with_failure(request, _events(answer), openai_error_event)
            close = cleanup.pop_all().aclose
            return EventStream(events, close, self._settings.keep_alive_seconds, kept)


@contextlib.contextmanager
def _counted(endpoint: Endpoint) -> Iterator[None]:
    endpoint.open_requests += 1
    try:
        yield
    finally:
        endpoint.open_requests -= 1


async def _events(answer: httpx.Response) -> AsyncGenerator[str]:
    """Only whole events go on, so that an error or a keep-alive may follow any of them."""
    unsent = ""
    try:
        async for text in answer.aiter_text():
            whole, separator, unsent = (unsent + text).rpartition("\n\n")
            if separator:
                yield whole + separator
    except httpx.TransportError:
        raise ApiError(502, "The endpoint was lost in mid-reply.", code="endpoint_lost") from None
