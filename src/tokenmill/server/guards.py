"""Middleware that decides who may call the server."""

import hmac
import ipaddress
import socket
from abc import ABC, abstractmethod
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.server.errors import ApiError
from tokenmill.server.settings import ServerSettings


class _Guard(ABC):
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope, Headers(scope=scope)) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    @abstractmethod
    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None: ...


class BrowserGuard(_Guard):
    """Keeps out web pages, whether they call across origins or point their own name at us."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        super().__init__(app, settings)
        names = ("localhost", socket.gethostname(), settings.host, *settings.allow_hosts)
        self._names = {name.lower() for name in names}

    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(host):
            message = f"The host {host!r} is not allowed. --allow-hosts lists other names."
            return ApiError(403, message, code="host_not_allowed")
        allowed = {f"http://{host}", f"https://{host}", *self._settings.allow_origins}
        if origin is not None and origin not in allowed and "*" not in allowed:
            message = f"The origin {origin!r} is not allowed. --allow-origins lists others."
            return ApiError(403, message, code="origin_not_allowed")
        return None

    def _is_own(self, host: str) -> bool:
        if "*" in self._names:
            return True
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name.removesuffix(".") not in self._names:
                ipaddress.ip_address(name)  # Only a name can be pointed elsewhere.
        except ValueError:
            return False
        return True


class KeyGuard(_Guard):
    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        key = self._settings.api_key
        if key is None or scope["path"] == "/health":
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if matches and scheme.lower() == "bearer":
            return None
        return ApiError(
            401,
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )
