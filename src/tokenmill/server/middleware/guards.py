"""Middleware that decides who may call the server."""

import hmac
import ipaddress
import re
import socket
from abc import ABC, abstractmethod
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.server.errors import SEES_CAUSES, ApiError
from tokenmill.server.middleware.callers import CALLER, identify, is_owner
from tokenmill.server.middleware.request_log import note
from tokenmill.server.paths import HEALTH_PATHS, is_admin_path, is_page_path
from tokenmill.server.settings import ADMIN_KEY_NAME, ServerSettings
from tokenmill.system import variables

LOCAL_ORIGINS = re.compile(
    r"https?://(([a-z0-9-]+\.)*localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:[0-9]+)?"
    r"|(app|file|tauri|vscode-file|vscode-webview)://.*"
)
"""Pages from the browser's own machine, and desktop apps. No site can take such an origin."""

# Public DNS has no such names. `.local` is left out, since any neighbour can claim one by mDNS.
_PRIVATE_DOMAINS = (".localhost", ".internal")


class _Guard(ABC):
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope, Headers(scope=scope)) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response(scope))(scope, receive, send)

    @abstractmethod
    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None: ...


class BrowserGuard(_Guard):
    """Refuses other sites' pages: cross-origin calls by Origin, and DNS rebinding by Host."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        super().__init__(app, settings)
        machine = socket.gethostname()
        names = ["localhost", machine, f"{machine}.local", settings.host, *settings.allow_hosts]
        # On Kubernetes a service's names hold its namespace, which only a running pod knows.
        names += variables.ALLOW_HOSTS.read().replace(",", " ").split()
        self._names = {name.lower() for name in names}

    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(host):
            message = f"The host {host!r} is not allowed. --allow-hosts lists other names."
            return ApiError(403, message, code="host_not_allowed")
        if origin is None or (
            self._settings.trusts_local_origins and LOCAL_ORIGINS.fullmatch(origin)
        ):
            return None
        allowed = {f"http://{host}", f"https://{host}", *self._settings.allow_origins}
        if origin not in allowed and "*" not in allowed:
            message = f"The origin {origin!r} is not allowed. --allow-origins lists others."
            return ApiError(403, message, code="origin_not_allowed")
        return None

    def _is_own(self, host: str) -> bool:
        if "*" in self._names or not host:  # A browser always sends a host.
            return True
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name not in self._names and not name.endswith(_PRIVATE_DOMAINS):
                ipaddress.ip_address(name)  # DNS rebinding needs a name, so an address is safe.
        except ValueError:
            return False
        return True


class KeyGuard(_Guard):
    """The admin key opens every route, and an API key all but the admin's. Names the caller."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        super().__init__(app, settings)
        self._api_keys = settings.named_keys
        admin = {} if settings.admin_key is None else {ADMIN_KEY_NAME: settings.admin_key}
        self._keys = admin | self._api_keys

    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        path, settings = scope["path"], self._settings
        matches = [(name, key) for name, key in self._keys.items() if _has_key(headers, key)]
        name, key = matches[0] if matches else (None, None)
        scope[CALLER] = identify(scope, name, key)
        if name is not None:
            note(Request(scope), key=name)
        if is_owner(scope):
            scope[SEES_CAUSES] = True
            return None
        if path in HEALTH_PATHS or is_page_path(path) or name == ADMIN_KEY_NAME:
            return None
        if not is_admin_path(path):
            return wrong_key("API") if self._api_keys and name is None else None
        if settings.admin_key is None:
            message = "The admin routes are off. Start the server with --admin-key."
            return ApiError(403, message, code="admin_off")
        return wrong_key("admin")


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(text.strip().encode("latin-1"), key.encode()) for text in given)


def wrong_key(kind: str) -> ApiError:
    return ApiError(
        401,
        f"The {kind} key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
        code=f"invalid_{kind.lower()}_key",
        headers={"WWW-Authenticate": "Bearer"},
    )
