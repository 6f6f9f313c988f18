"""One row of a batch file, and the body that it stands for."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenmill.contracts.errors import BadRequestError, TokenmillError

Json = dict[str, Any]

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
EMBEDDINGS_URL = "/v1/embeddings"
RERANK_URL = "/v1/rerank"

ROW_DIGITS = 20


class BatchFileError(TokenmillError, ValueError):
    """A whole file cannot be used. The message continues the file's name."""

    code = "invalid_file"


@dataclass(frozen=True)
class InputRow:
    line: int
    custom_id: str
    url: str = ""
    """Empty for a plain prompt, whose body has `prompt` or `messages`, and may have `system`."""
    body: Json = field(default_factory=dict)
    problem: str = ""
    """Why the row cannot be read, if it cannot."""

    @cached_property
    def digest(self) -> str:
        """Ties a stored result to the content of its row, wherever that stands in the file."""
        request = [self.custom_id, self.url, sorted(self.body.items())]
        content = [self.line] if self.problem else request
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:ROW_DIGITS]

    def body_for(self, url: str) -> Json:
        """The body to send to `url`. Raises the row's problem."""
        if self.problem:
            raise BadRequestError(self.problem)
        body = dict(self.body)
        if body.get("stream"):
            raise BadRequestError("A batch does not take stream.", "stream")
        body.pop("request_id", None)  # `custom_id` names a row, and a repeated id would clash.
        if self.url:
            return body
        if url == CHAT_URL:
            return _as_chat(body)
        for name in ("messages", "system"):
            if name in body:
                raise BadRequestError.at(name, f" needs the endpoint {CHAT_URL}, not {url}.")
        if url != COMPLETIONS_URL:
            body["input"] = body.pop("prompt")
        return body


def _as_chat(body: Json) -> Json:
    if "prompt" in body:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    if "system" in body and isinstance(body["messages"], list):
        body["messages"] = [{"role": "system", "content": body.pop("system")}, *body["messages"]]
    return body


def canonical_url(url: str) -> str:
    """An endpoint's path, however it is typed: `chat`, `v1/embeddings/` or a whole URL."""
    name = url.strip().lower().rpartition("v1/")[2].strip("/")
    return CHAT_URL if name == "chat" else f"/v1/{name}"
