"""Each call as a request and a way to read its answer, for both clients to send."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx

from tokenmill.catalog.reading import entry_of, read_entries
from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import ConfigError, ServerError
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.server.llm_inference.schema import PredictionResult
from tokenmill.server.paths import is_admin_path
from tokenmill.server.registry.status import ModelStatus, Status
from tokenmill.system import variables

Answer = TypeVar("Answer")
Deployable = str | os.PathLike[str] | Mapping[str, Any]
"""A model file, a folder of them, or one entry."""

USUAL_URL = "http://127.0.0.1:8000"
_SECONDS_TO_CONNECT = 10


@dataclass(frozen=True)
class Call(Generic[Answer]):
    method: str
    path: str
    read: Callable[[Any], Answer]
    body: object = None

    def answer_in(self, response: httpx.Response) -> Answer:
        check(response)
        try:
            return self.read(response.json())
        except (ValueError, LookupError, TypeError) as error:
            start = response.text[:200]
            problem = f"The answer to {self.path} is not a tokenmill server's: {start}"
            raise ServerError(problem, response.status_code) from error


class Keys:
    """A key that is given goes with every call. The environment's admin key can run code on a
    cluster, so it goes only with the calls that need it."""

    def __init__(self, given: str | None) -> None:
        usual = given or variables.API_KEY.read()
        self._usual = _authorization(usual)
        self._admin = _authorization(given or variables.ADMIN_KEY.read() or usual)

    def headers_for(self, call: Call[Any]) -> dict[bytes, bytes]:
        return self._admin if is_admin_path(call.path) else self._usual


def _authorization(key: str) -> dict[bytes, bytes]:
    key = key.strip()  # As the server does, since a key from a file keeps its line's end.
    if not key.isprintable():  # httpx would put the key in its error.
        raise ConfigError("The key must be one line of printable text.")
    return {b"Authorization": f"Bearer {key}".encode()} if key else {}


def connection(url: str, timeout: float | None) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"{without_secrets(url)!r} is not a URL such as {USUAL_URL}.")
    return {
        "base_url": url.rstrip("/").removesuffix("/v1"),
        "timeout": httpx.Timeout(timeout, connect=_SECONDS_TO_CONNECT),
    }


@contextmanager
def reaching(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        cause = str(error) or type(error).__name__
        address = without_secrets(str(url))
        raise ServerError(f"The connection to {address} failed: {cause}.", None) from error


def check(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        error = response.json()["error"]
        message = error if isinstance(error, str) else error["message"]
    except (ValueError, LookupError, TypeError):
        message = f"The server answered {response.status_code}: {response.text[:200]}"
    raise ServerError(message, response.status_code)


def status() -> Call[Status]:
    return Call("GET", "/status", Status.model_validate)


def deploy(source: Deployable) -> list[Call[ModelStatus]]:
    def put(entry: ModelEntry) -> Call[ModelStatus]:
        body = entry.model_dump(mode="json", exclude_defaults=True)
        return Call("PUT", f"/admin/models/{_quoted(entry.name)}", ModelStatus.model_validate, body)

    if isinstance(source, Mapping):
        return [put(entry_of(dict(source)))]
    return [put(entry) for entry in read_entries([Path(source)])]


def stop(name: str) -> Call[None]:
    return Call("DELETE", f"/admin/models/{_quoted(name)}", lambda answer: None)


def logs(name: str, lines: int) -> Call[str]:
    return Call("GET", f"/admin/logs/{_quoted(name)}?lines={lines}", lambda answer: answer["text"])


def predict(
    name: str, prompts: str | Sequence[str], app: str, raw: bool, sampling: Mapping[str, Any]
) -> Call[list[PredictionResult]]:
    def read(answer: list[Any]) -> list[PredictionResult]:
        return list(map(PredictionResult.model_validate, answer))

    texts = [prompts] if isinstance(prompts, str) else prompts
    body = {
        **sampling,
        "prompt": [{"prompt": text, "use_prompt_format": not raw} for text in texts],
    }
    return Call("POST", f"/api/v1/{_quoted(app)}/{_quoted(name)}/run/predict", read, body)


def stream(name: str, prompt: str, app: str, raw: bool, sampling: Mapping[str, Any]) -> Call[str]:
    whole = predict(name, prompt, app, raw, sampling)
    return Call("POST", whole.path.removesuffix("predict") + "stream", str, whole.body)


def _quoted(name: str) -> str:
    return quote(name, safe="")
