"""The OpenAPI document.

The routes check their own bodies, so FastAPI is only told of the types.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, TypeAdapter

from tokenmill.frontend.validation import type_adapter

_REFERENCE = "#/components/schemas/{model}"
_body_types: dict[type, None] = {}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


def described(body: type | None, result: Any, streams: bool = False) -> dict[str, Any]:
    """The arguments with which a route's decorator documents its body and its result."""
    success: dict[str, Any] = {"model": result}
    if streams:
        success["content"] = {"text/event-stream": {}}
    responses = {200: success, "4XX": {"model": Error}, "5XX": {"model": Error}}
    if body is None:
        return {"responses": responses}
    _body_types[body] = None
    content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}}
    request_body = {"required": True, "content": content}
    return {"responses": responses, "openapi_extra": {"requestBody": request_body}}


def document(app: FastAPI) -> dict[str, Any]:
    content = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, schemas = TypeAdapter.json_schemas(
        [(body, "validation", type_adapter(body)) for body in _body_types], ref_template=_REFERENCE
    )
    content["components"]["schemas"] |= schemas["$defs"]
    return content
