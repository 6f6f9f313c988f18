"""Parses a body's JSON with bounded memory, and without holding the GIL for long."""

import json
import re
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.validation import check_nesting, excess_in_json
from tokenmill.server.errors import ApiError
from tokenmill.text.tokenizer import repair

# Without one of these a body holds no surrogate: an escaped one, a raw one, or wider code units.
_SIGNS_OF_SURROGATES = [
    re.compile(sign) for sign in (rb"\\u[dD][89a-fA-F]", rb"\xed[\xa0-\xbf]", rb"\0")
]
_LARGE_BYTES = 2**22
# The parser is C code, in which other threads get a turn only while it calls Python.
_INTERRUPTIBLE: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "object_hook": lambda fields: fields,
}


def parse_json(content: bytes) -> Any:
    """Half a surrogate pair becomes U+FFFD."""
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")
        if excess := excess_in_json(text):
            raise ApiError(413, f"The body's JSON has {excess}.")
        decoder = json.JSONDecoder(**_INTERRUPTIBLE if len(content) > _LARGE_BYTES else {})
        body = decoder.decode(text)
    except UnicodeDecodeError as error:
        problem = f"The body is not valid {error.encoding.upper()} at byte {error.start}."
        raise BadRequestError(problem) from None
    except ValueError as error:
        raise BadRequestError(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise BadRequestError("The body is nested too deeply.") from None
    if not any(sign.search(content) for sign in _SIGNS_OF_SURROGATES):
        return body
    for name, value in body.items() if isinstance(body, dict) else [("The body", body)]:
        check_nesting(value, (repair(name),))
    return _repaired(body)


def _repaired(value: Any) -> Any:
    if isinstance(value, str):
        return repair(value)
    if isinstance(value, dict):
        return {repair(key): _repaired(item) for key, item in value.items()}
    return list(map(_repaired, value)) if isinstance(value, list) else value
