"""Who may change the library through Ollama's routes."""

from starlette.requests import Request

from tokenmill.server.errors import ApiError
from tokenmill.server.middleware.callers import caller_of, is_owner
from tokenmill.server.middleware.guards import LOCAL_ORIGINS, wrong_key
from tokenmill.server.service import service_of
from tokenmill.server.settings import ADMIN_KEY_NAME, is_loopback

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


def require_manager(request: Request) -> None:
    if (refusal := refusal_to_manage(request)) is not None:
        raise refusal


def refusal_to_manage(request: Request) -> ApiError | None:
    """A server that only its own machine reaches, and that has no key, is as open as Ollama."""
    service = service_of(request)
    settings = service.settings
    if not service.models.serves_library:
        message = (
            "This server's models come from its command line or its model file. "
            "`tokenmill serve` with no model serves the library, which this route changes."
        )
        return ApiError(400, message, code="no_library")
    if is_owner(request.scope) or caller_of(request).key_name == ADMIN_KEY_NAME:
        return None
    if settings.admin_key is not None:
        return wrong_key("admin")
    is_proxied = any(header in request.headers for header in _PROXY_HEADERS)
    if settings.named_keys or is_proxied or not is_loopback(settings.host):
        message = (
            "With an API key, behind a proxy or beyond loopback, changing the library needs the "
            "admin key. Start the server with --admin-key."
        )
        return ApiError(403, message, code="admin_off")
    # A browser sends an origin with every POST and DELETE. A `*` that lets all sites chat, or
    # lets any name lead here, must not also let them fill the disk or delete models.
    origin = request.headers.get("origin")
    if origin is None or LOCAL_ORIGINS.fullmatch(origin) or origin in settings.allow_origins:
        return None
    message = f"A page from {origin!r} may change the library only if --allow-origins names it."
    return ApiError(403, message, code="origin_not_allowed")
