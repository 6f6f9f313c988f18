"""The model behind `run` and `chat`: a running server's if one can stand in, else their own."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import typer

from tokenmill.cli import flags
from tokenmill.cli.option_flags import Given
from tokenmill.cli.output import notice
from tokenmill.config.engine import EngineConfig
from tokenmill.system import variables

if TYPE_CHECKING:
    from tokenmill.api.sync_engine import Engine
    from tokenmill.cli.own_server import OwnServer

Json = dict[str, Any]

NoServer = Annotated[
    bool,
    typer.Option(
        "--no-server",
        envvar=variables.NO_SERVER.name,
        help="Load the model in this process, even if your running server has it.",
    ),
]

_STREAMED: Json = {"stream": True, "stream_options": {"include_usage": True}}


class ChatModel(Protocol):
    def reply(self, messages: list[Json], **options: Any) -> AbstractContextManager[Iterator[Json]]:
        """The chunks of a chat completion, with usage in the last. `options` are its fields."""

    def measure(self, messages: list[Json]) -> tuple[int, int]:
        """The tokens of a conversation, and of the context window."""

    def metrics_text(self) -> str: ...


class EngineModel:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    @contextlib.contextmanager
    def reply(self, messages: list[Json], **options: Any) -> Iterator[Iterator[Json]]:
        stream = self._engine.chat.completions.create(messages=messages, **_STREAMED, **options)
        with contextlib.closing(stream):
            yield (chunk.model_dump() for chunk in stream)

    def measure(self, messages: list[Json]) -> tuple[int, int]:
        tokens = self._engine.conv_template.encode(messages)
        return len(tokens), self._engine.max_input_sequence_length

    def metrics_text(self) -> str:
        return self._engine.metrics().prometheus_text()


class ServerModel:
    def __init__(self, server: "OwnServer", name: str) -> None:
        self._server = server
        self._name = name

    def reply(self, messages: list[Json], **options: Any) -> AbstractContextManager[Iterator[Json]]:
        body = {"model": self._name, "messages": messages, **_STREAMED, **options}
        return self._server.events("/v1/chat/completions", body)

    def measure(self, messages: list[Json]) -> tuple[int, int]:
        counts = self._server.call("POST", "/tokenize", {"model": self._name, "messages": messages})
        return counts["count"], counts["max_model_len"]

    def metrics_text(self) -> str:
        return self._server.text("GET", "/metrics")

    def load(self) -> None:
        self._server.call("POST", "/admin/load", {"model": self._name})


@contextlib.contextmanager
def open_chat_model(
    model: str, model_options: Given, engine_options: Given, overrides: str, no_server: bool
) -> Iterator[ChatModel]:
    """Options of loading go here. Those of a request go to `reply`, and work with any server."""
    engine_fields = flags.engine_fields(engine_options, overrides)
    if not no_server and (served := _on_a_server(model, model_options | engine_fields)):
        yield served
        return
    from tokenmill.api.sync_engine import Engine

    config = EngineConfig(**{"mode": "interactive", **engine_fields})
    with Engine(model, engine_config=config, **model_options) as engine:
        yield EngineModel(engine)


def _on_a_server(model: str, options: Given) -> ServerModel | None:
    refusals = []
    for server, match in _matches(model, options):
        if match["differences"]:
            differences = ", ".join(match["differences"])
            refusals.append(f"The server at {server.url} differs in {differences}.")
            continue
        own = f", with its own {', '.join(match['settings'])}" if match["settings"] else ""
        notice(f"{match['name']} runs on the server at {server.url}{own}.")
        served = ServerModel(server, match["name"])
        if not match["is_loaded"]:
            served.load()
        return served
    if refusals:
        notice(f"{' '.join(refusals)} So the model is loaded here.")
    return None


def _matches(model: str, options: Given) -> Iterator[tuple["OwnServer", Json]]:
    """The servers that have the model. If none has, a download may give it to the library's."""
    from tokenmill.cli.own_server import own_servers

    lacking, is_served = [], False
    for server in own_servers():
        if (match := server.match(model, options))["name"] is not None:
            is_served = True
            yield server, match
        elif server.serves_library:
            lacking.append(server)
    if is_served or not lacking or os.path.exists(model):
        return
    from tokenmill.loading.checkpoints import locate_model

    locate_model(model)  # The download shows its progress here.
    for server in lacking:
        if (match := server.match(model, options))["name"] is not None:
            yield server, match
