"""Puts the routes and the middleware together."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server import (
    admin_routes,
    library_fit,
    library_overview,
    operation_routes,
    owner_routes,
)
from tokenmill.server.anthropic import routes as anthropic_routes
from tokenmill.server.batches import routes as batch_routes
from tokenmill.server.bodies import NOTICE_HEADERS
from tokenmill.server.errors import as_api_error
from tokenmill.server.llama_cpp import routes as llama_cpp_routes
from tokenmill.server.llm_inference import routes as llm_inference_routes
from tokenmill.server.llm_inference import serving_routes
from tokenmill.server.middleware.admission import Admission, Load
from tokenmill.server.middleware.base_url import OptionalVersion
from tokenmill.server.middleware.fresh_models import FreshModels
from tokenmill.server.middleware.guards import LOCAL_ORIGINS, BrowserGuard, KeyGuard
from tokenmill.server.middleware.request_log import RequestLog, note
from tokenmill.server.ollama import library_routes as ollama_library_routes
from tokenmill.server.ollama import model_routes as ollama_model_routes
from tokenmill.server.ollama import routes as ollama_routes
from tokenmill.server.openai import audio_routes, microserving_routes, model_routes
from tokenmill.server.openai import routes as openai_routes
from tokenmill.server.openapi import document
from tokenmill.server.page import routes as page
from tokenmill.server.responses import routes as responses_routes
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings
from tokenmill.server.unknown_paths import UnknownPaths


def create_app(service: Service) -> FastAPI:
    layers = [*middleware(service.settings, service.load), Middleware(FreshModels, service.models)]
    app = FastAPI(
        title="tokenmill",
        version=version("tokenmill"),
        middleware=layers,
        exception_handlers={HTTPException: answer_with_error},
        docs_url=None,  # These two pages would load their scripts from another host.
        redoc_url=None,
    )
    app.state.service = service
    routers = [
        openai_routes.router,
        audio_routes.router,
        responses_routes.router,
        batch_routes.router,
        model_routes.router,
        operation_routes.router,
        admin_routes.router,
        library_overview.router,
        library_fit.router,
        page.router,
        anthropic_routes.router,
        ollama_routes.router,
        ollama_model_routes.router,
        ollama_library_routes.router,
        llama_cpp_routes.router,
        llm_inference_routes.router,
        serving_routes.router,
    ]
    if service.settings.enable_tracing:
        routers.append(operation_routes.tracing_router)
    if service.settings.enable_debug:
        routers.append(operation_routes.debug_router)
    if service.settings.transfer is not None:
        routers.append(microserving_routes.router)
    for router in routers:
        app.include_router(router)
    app.include_router(owner_routes.router)  # It is left out of the advice on unknown paths.
    routes = [route for router in routers for route in router.routes]
    app.add_exception_handler(404, UnknownPaths(routes))
    app.openapi = cache(partial(document, app))  # type: ignore[method-assign]
    return app


def middleware(settings: ServerSettings, load: Load) -> list[Middleware]:
    """Outermost first. A browser's preflight carries no key, so CORS comes before that."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.allow_origins,
        allow_origin_regex=LOCAL_ORIGINS.pattern if settings.trusts_local_origins else None,
        allow_methods=settings.allow_methods,
        allow_headers=settings.allow_headers,
        allow_credentials=settings.allow_credentials,
        expose_headers=NOTICE_HEADERS,
    )
    return [
        Middleware(RequestLog),
        Middleware(OptionalVersion),
        Middleware(BrowserGuard, settings),
        cors,
        Middleware(KeyGuard, settings),
        Middleware(Admission, load),
        Middleware(_ErrorAnswers),
    ]


async def answer_with_error(request: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    if cause := failure.code or failure.param:
        note(request, error=cause)
    return failure.response(request.scope)


class _ErrorAnswers:
    """A stream that cannot report its failure is left unfinished, which breaks the connection."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def watch(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception as error:
            response = await answer_with_error(Request(scope), error)
            if not has_started:
                await response(scope, receive, send)
