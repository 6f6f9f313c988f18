"""Calls a server that this user runs on this machine.

`run` waits for these imports before its first word, so they are all from the standard library.
"""

import contextlib
import http.client
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.cli.output import notice
from tokenmill.contracts.errors import BadRequestError, ServerError
from tokenmill.system import variables
from tokenmill.system.server_sockets import SECRET_HEADER, connect, socket_paths

Json = dict[str, Any]

_SECONDS_TO_ANSWER = 5
_LEAST_SILENT_SECONDS = 60


class OwnServer:
    def __init__(self, socket_path: Path) -> None:
        self._socket_path = socket_path
        about = self.call("GET", "/admin/server", timeout=_SECONDS_TO_ANSWER)
        self.url: str = about["url"]
        self.pid: int = about["pid"]
        self.version: str = about["version"]
        self.serves_library: bool = about["serves_library"]
        self._silent_seconds = max(_LEAST_SILENT_SECONDS, 3 * about["keep_alive_seconds"])

    def match(self, model: str, options: Json | None = None) -> Json:
        """The served model that a user means by `model`. server/owner_routes.py has the fields."""
        wanted = {
            "model": model,
            "folder": os.getcwd(),
            "options": options or {},
            "instruction_set": variables.ISA.read(),
        }
        return self.call("POST", "/admin/match", wanted)

    def call(
        self, method: str, path: str, body: Json | None = None, timeout: float | None = None
    ) -> Json:
        answer: Json = json.loads(self.text(method, path, body, timeout))
        return answer

    def text(
        self, method: str, path: str, body: Json | None = None, timeout: float | None = None
    ) -> str:
        with self._response(method, path, body, timeout) as response, _as_server_error():
            return response.read().decode()

    @contextlib.contextmanager
    def events(self, path: str, body: Json) -> Iterator[Iterator[Json]]:
        """A stream's events. Leaving the block cancels the request."""
        with self._response("POST", path, body, self._silent_seconds) as response:
            if ignored := response.getheader("x-tokenmill-ignored"):
                raise ServerError(
                    f"The server at {self.url} would ignore {ignored}. It runs tokenmill "
                    f"{self.version}. Restart it, or give --no-server."
                )
            yield _events_of(response)

    @contextlib.contextmanager
    def _response(
        self, method: str, path: str, body: Json | None, timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection("localhost")
        with _as_server_error():
            own = connect(self._socket_path, timeout)
        headers = {SECRET_HEADER: own.secret} if own.secret else {}
        with own.socket as connection.sock:
            with _as_server_error():
                connection.request(
                    method, path, None if body is None else json.dumps(body), headers
                )
                response = connection.getresponse()
                if response.status != 200:
                    raise _error_of(json.load(response), response.status)
            with response:
                yield response


def own_servers() -> Iterator[OwnServer]:
    """The servers that answer, the newest first."""
    for path in socket_paths():
        try:
            yield OwnServer(path)
        except ServerError as error:
            if not isinstance(error.__cause__, ConnectionRefusedError | FileNotFoundError):
                notice(f"Skipping the server at {path}. {error}")


def _events_of(response: http.client.HTTPResponse) -> Iterator[Json]:
    with _as_server_error():
        for line in response:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: "):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise _error_of(event, None)
                yield event
    raise ServerError("The server stopped in the middle of the reply.")


def _error_of(body: Json, status: int | None) -> BadRequestError | ServerError:
    error = body["error"]
    if status in (400, None) and error["type"] == "invalid_request_error":
        return BadRequestError(error["message"], error["param"])
    return ServerError(error["message"], status)


@contextlib.contextmanager
def _as_server_error() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
        raise ServerError(f"The server does not answer: {error}.") from error
