"""The pictures and the schema of a prompt at the command line, as parts of a request."""

import base64
import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.system.files import read_start

_MOST_SCHEMA_BYTES = 2**20
_SHAPING_KEYWORDS = (
    *("type", "properties", "items", "prefixItems", "enum", "const", "pattern"),
    *("anyOf", "oneOf", "allOf", "$ref"),
)


def image_part(path: str) -> dict[str, Any]:
    """The model's front end checks the size and the format."""
    from tokenmill.media.urls import MAX_IMAGE_BYTES  # It imports httpx.

    encoded = base64.b64encode(_start_of(path, MAX_IMAGE_BYTES + 1)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{encoded}"}}


def response_format(given: str) -> dict[str, Any]:
    """`given` is a JSON Schema, or the path of a file that holds one."""
    is_text = given.lstrip().startswith("{")
    name = "--schema" if is_text else given
    content = given if is_text else _start_of(given, _MOST_SCHEMA_BYTES + 1)
    if len(content) > _MOST_SCHEMA_BYTES:
        raise BadRequestError(f"{name} has more than {_MOST_SCHEMA_BYTES} bytes.")
    try:
        schema = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"{name} is not valid JSON: {error}.") from None
    # Taken as a schema, OpenAI's wrapper would allow any JSON.
    if isinstance(schema, dict) and schema.get("type") == "json_schema":
        schema = schema.get("json_schema", schema)
    if isinstance(schema, dict) and "name" in schema and "schema" in schema:
        schema = schema["schema"]
    if not isinstance(schema, dict):
        raise BadRequestError(f"{name} must hold a JSON Schema, which is an object.")
    if schema and schema.keys().isdisjoint(_SHAPING_KEYWORDS):
        raise BadRequestError(
            f"{name} is not a JSON Schema: it has neither type nor properties. "
            'A schema looks like {"type": "object", "properties": {"age": {"type": "integer"}}}.'
        )
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@contextlib.contextmanager
def fields_named(names: Mapping[str, str]) -> Iterator[None]:
    """In an error, a field whose path starts with a key of `names` gets the user's name for it."""
    try:
        yield
    except BadRequestError as error:
        field = error.param or ""
        for start, name in names.items():
            if field.startswith(start):
                raise BadRequestError(str(error).replace(field, name)) from None
        raise


def _start_of(path: str, size: int) -> bytes:
    try:
        return read_start(os.path.expanduser(path), size)
    except OSError as error:
        raise BadRequestError(f"{path} cannot be read: {error.strerror}.") from None
