"""Tells a request for a path without a route which route it may have meant."""

from collections.abc import Iterable
from difflib import SequenceMatcher

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tokenmill.server.errors import ApiError

_LONGEST_PATH = 200
_ENDING_BONUS = 0.2  # Small enough that a route which is one typo away still wins.


class UnknownPaths:
    """The handler of the router's 404."""

    def __init__(self, routes: Iterable[BaseRoute]) -> None:
        self._routes = [route for route in routes if isinstance(route, Route)]

    async def __call__(self, request: Request, error: Exception) -> Response:
        path = request.scope["path"][:_LONGEST_PATH]
        message = f"There is no route {path!r}. {self._advice(request.method, path)}"
        return ApiError(404, message, code="route_not_found").response(request.scope)

    def _advice(self, method: str, path: str) -> str:
        if path == "/api/push":  # Ollama's.
            return "Models cannot be pushed to a registry."

        def nearness(route: Route) -> tuple[float, bool]:
            # A base URL with too much in it leaves a whole route at the end of the path.
            ends_path = route.path_format != "/" and path.lower().endswith(route.path_format)
            likeness = SequenceMatcher(None, path.lower(), route.path_format).ratio()
            return likeness + _ENDING_BONUS * ends_path, method in (route.methods or ())

        nearest = max(self._routes, key=nearness)
        methods = sorted(nearest.methods or ())
        return f"The nearest is {methods[0]} {nearest.path_format}."
