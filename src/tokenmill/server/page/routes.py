"""The web page. Its files hold no data, so they need no key."""

from functools import cache
from importlib.resources import files

import xxhash
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.server.errors import ApiError

router = APIRouter(include_in_schema=False, tags=["Web page"])

_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
    "txt": "text/plain",
    "woff2": "font/woff2",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
    "font-src 'self'; media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@cache
def _assets() -> dict[str, bytes]:
    folder = files("tokenmill.server.page") / "assets"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    """Serve the web page."""
    return await asset(request, "index.html")


@router.get("/assets/{name}")
async def asset(request: Request, name: str) -> Response:
    """Serve a script, a style sheet or another file of the web page."""
    if (content := _assets().get(name)) is None:
        raise ApiError(404, "Not Found.")
    headers = _HEADERS | {"ETag": f'"{xxhash.xxh3_64_hexdigest(content)}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES.get(name.rpartition(".")[2]))
