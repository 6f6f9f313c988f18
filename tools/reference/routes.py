"""The blocks of routes.md, from the server's routes. A route's tag names its API."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastapi.routing import iter_route_contexts

from tokenmill.server import owner_routes
from tokenmill.server.app import create_app
from tokenmill.server.ollama.access import require_manager
from tokenmill.server.paths import HEALTH_PATHS, is_admin_path, is_page_path
from tokenmill.server.proxy import FORWARDED_ROUTES
from tokenmill.server.registry.local import LocalModels
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings, TransferSettings
from tools.reference.markdown import code, prose, table

_HEADINGS = ("Method", "Path", "Access", "What it does")
_FLAGS_THAT_ADD_ROUTES = {
    "--enable-tracing": ServerSettings(enable_tracing=True),
    "--enable-debug": ServerSettings(enable_debug=True),
    "--kv-transfer-address": ServerSettings(transfer=TransferSettings("127.0.0.1", 0, "")),
}


class Route(NamedTuple):
    api: str
    method: str
    path: str
    access: str
    summary: str

    def row(self, note: str = "") -> tuple[str, ...]:
        return self.method, code(self.path), self.access, self.summary + note


def blocks() -> dict[str, str]:
    usual = list(routes(ServerSettings()))
    rows: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for route in usual:
        rows[route.api].append(route.row())
    for flag, settings in _FLAGS_THAT_ADD_ROUTES.items():
        for route in routes(settings):
            if route not in usual:
                rows[route.api].append(route.row(f" It needs {code(flag)}."))
    rows["router"] = [one.row() for one in usual if (one.method, one.path) in FORWARDED_ROUTES]
    return {api: table(_HEADINGS, own) for api, own in rows.items()}


def routes(settings: ServerSettings) -> Iterator[Route]:
    """The public routes. Those of the owner's Unix socket are private to our own commands."""
    app = create_app(Service(LocalModels([], None), settings))
    private = [getattr(route, "endpoint", None) for route in owner_routes.router.routes]
    for route in iter_route_contexts(app.routes):
        if (path := route.path) and path == app.openapi_url:
            yield Route("Monitoring", "GET", path, "API key", "Return the OpenAPI document.")
        elif route.endpoint not in private:
            yield _described(route)


def _described(route: Any) -> Route:
    if len(route.tags) != 1 or not route.description:
        raise ValueError(f"The route {route.path} needs a docstring, and a tag that names its API.")
    summary = prose(route.description.partition("\n\n")[0])
    methods = ", ".join(sorted(route.methods))
    return Route(route.tags[0], methods, route.path_format, _access(route), summary)


def _access(route: Any) -> str:
    """Follows `KeyGuard`, and the check with which the library's routes begin."""
    if route.path in HEALTH_PATHS or is_page_path(route.path):
        return "anyone"
    if is_admin_path(route.path):
        return "admin key"
    called = inspect.getclosurevars(route.endpoint).globals.values()
    return "library rights" if require_manager in called else "API key"
