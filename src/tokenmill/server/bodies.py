"""JSON in and out."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.validation import check_nesting
from tokenmill.server.middleware.request_log import note
from tokenmill.text.tokenizer import repair

Json = dict[str, Any]

NOTICE_HEADERS = (
    "x-tokenmill-ignored",
    *(f"x-tokenmill-truncated-{unit}" for unit in ("items", "messages", "tokens")),
)

# Without one of these a body holds no surrogate: an escaped one, a raw one, or wider code units.
_SIGNS_OF_SURROGATES = [
    re.compile(sign) for sign in (rb"\\u[dD][89a-fA-F]", rb"\xed[\xa0-\xbf]", rb"\0")
]
_MOST_NAMES_SHOWN = 20


async def read_object(request: Request) -> Json:
    """The body, without its null fields."""
    if not isinstance(body := await read_value(request), dict):
        raise BadRequestError("The body must be a JSON object.")
    return without_nulls(body)


async def read_value(request: Request) -> Any:
    """Half a surrogate pair becomes U+FFFD."""
    content = await request.body()
    try:
        body = json.loads(content)
    except UnicodeDecodeError as error:
        problem = f"The body is not valid {error.encoding.upper()} at byte {error.start}."
        raise BadRequestError(problem) from None
    except ValueError as error:
        raise BadRequestError(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise BadRequestError("The body is nested too deeply.") from None
    if any(sign.search(content) for sign in _SIGNS_OF_SURROGATES):
        for name, value in body.items() if isinstance(body, dict) else [("The body", body)]:
            check_nesting(value, (name,))
        body = json.loads(repair(json.dumps(body, ensure_ascii=False)))
    return body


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
    text = content.model_dump_json() if isinstance(content, BaseModel) else json.dumps(content)
    return Response(text, headers=headers, media_type="application/json")


def whole_arguments(text: str) -> Json | None:
    """A call's arguments as an object, unless the token limit has cut them."""
    try:
        arguments: Json = json.loads(text)
    except ValueError:
        return None
    return arguments
