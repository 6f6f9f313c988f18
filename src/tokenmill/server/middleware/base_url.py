"""Serves the clients whose base URL lacks /v1."""

from starlette.types import ASGIApp, Receive, Scope, Send

_FIRST_SEGMENTS = (
    "audio",
    "batches",
    "chat",
    "completions",
    "files",
    "messages",
    "models",
    "responses",
)


class OptionalVersion:
    """Puts /v1 ahead of a path that needs it, before the guards and the routes see the path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path.removeprefix("/").partition("/")[0] in _FIRST_SEGMENTS:
            scope = {**scope, "path": f"/v1{path}", "raw_path": b"/v1" + scope["raw_path"]}
        await self._app(scope, receive, send)
