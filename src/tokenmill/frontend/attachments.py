"""The text that a model gets for a file, or for the record of a tool that a provider has run."""

import base64
import json

from tokenmill.contracts.errors import BadRequestError, FieldPath

# docs/http-api.md quotes this wording.
UNREAD_FILE = "[A file is left out, since this model cannot read it.]"
UNREAD_FILE_NAME = "tool_result.file"
"""The name under which the header x-tokenmill-ignored reports such a file."""


def file_text(name: str | None, data: str | None) -> str | None:
    """A text file under its name, or None for any other. `data` is base64 or a data URL of it."""
    if data is None:
        return None
    try:
        text = base64.b64decode(data.rpartition(",")[2], validate=True).decode("utf-8-sig")
    except ValueError:
        return None
    if text.startswith("%PDF-") or "\0" in text:
        return None
    return f"{name}\n{text}" if name else text


def unreadable_file(path: FieldPath) -> BadRequestError:
    problem = ": only text files within the request are read, not PDFs, links or file ids."
    return BadRequestError.at(path, problem, " Send the file's text.")


def record_text(record: object) -> str:
    if isinstance(record, str):
        return record
    return json.dumps(_readable(record), ensure_ascii=False)


def _readable(value: object) -> object:
    """Without encrypted fields and binary data, which would only fill the context."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return UNREAD_FILE
    return {
        name: _readable(inner)
        for name, inner in value.items()
        if inner is not None and not name.startswith("encrypted_")
    }
