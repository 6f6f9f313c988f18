"""JSON in and out."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.json_parsing import parse_json
from tokenmill.server.middleware.request_log import note
from tokenmill.server.replies import ascii_json
from tokenmill.system.offload import offload_if_large

Json = dict[str, Any]
Value = TypeVar("Value")

NOTICE_HEADERS = (
    "x-tokenmill-ignored",
    *(f"x-tokenmill-truncated-{unit}" for unit in ("items", "messages", "tokens")),
)

_MOST_NAMES_SHOWN = 20
_BODY_SIZE = "tokenmill.body_size"


async def read_object(request: Request) -> Json:
    """The body, without its null fields."""
    if not isinstance(body := await read_value(request), dict):
        raise BadRequestError("The body must be a JSON object.")
    return await off_loop(request, without_nulls, body)


async def read_known(request: Request, kind: type) -> tuple[Json, list[str]]:
    """The body's fields that `kind` declares, and the names of the others."""
    return await off_loop(request, split_known, await read_object(request), kind.__annotations__)


async def read_value(request: Request) -> Any:
    return await off_loop(request, parse_json, await request.body())


def body_size(request: HTTPConnection) -> int:
    """In bytes, once `off_loop` has been called for the request."""
    return int(request.scope.get(_BODY_SIZE, 0))


async def off_loop(request: Request, work: Callable[..., Value], *args: Any) -> Value:
    """Do work that grows with the request's body. For a large one it runs in a thread."""
    request.scope[_BODY_SIZE] = len(await request.body())
    return await offload_if_large(body_size(request), work, *args)


def without_nulls(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def split_known(body: Mapping[str, Any], known: Collection[str]) -> tuple[Json, list[str]]:
    """The known fields, and the names of the others."""
    kept = {name: value for name, value in body.items() if name in known}
    others = [name for name in body if name not in known]
    for name in others:
        if name.lower() in known:  # It was meant to have an effect.
            raise BadRequestError.at(name, f" must be in lower case: {name.lower()}.")
    return kept, others


def report_ignored(request: Request, names: Sequence[str]) -> dict[str, str]:
    """Log what had no effect, and return the header that tells the client."""
    if not names:
        return {}
    shown = [quote(name[:64], safe="[].") for name in names[:_MOST_NAMES_SHOWN]]
    listed = ",".join(shown + ["..."] * (len(names) > len(shown)))
    note(request, ignored=listed)
    return {"x-tokenmill-ignored": listed}


def json_response(content: object, headers: Mapping[str, str] | None = None) -> Response:
    text = content.model_dump_json() if isinstance(content, BaseModel) else ascii_json(content)
    return Response(text, headers=headers, media_type="application/json")


def whole_arguments(text: str) -> Json | None:
    """A call's arguments as an object, unless the token limit has cut them."""
    try:
        arguments: Json = json.loads(text)
    except ValueError:
        return None
    return arguments
