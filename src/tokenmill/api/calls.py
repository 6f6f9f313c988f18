"""The parts of a Python call that `Engine` and `AsyncEngine` share: all but the waiting."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Generic

from tokenmill.api.openai.endpoints import Endpoint
from tokenmill.api.openai.from_events import Chunk, Whole
from tokenmill.api.openai.schema import parse, with_extra_body
from tokenmill.api.openai.to_request import field_name
from tokenmill.contracts.errors import reported_as
from tokenmill.contracts.request import Update
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.prepared import all_events, prepare


def request_id_in(arguments: Mapping[str, Any]) -> object:
    """The id in arguments that are not validated yet, so that `abort` works from the start."""
    return with_extra_body(arguments).get("request_id")


class ApiCall(Generic[Whole, Chunk]):
    """Creating one validates and tokenizes, so whatever is wrong is raised at once."""

    def __init__(
        self, model: LoadedModel, endpoint: Endpoint[Whole, Chunk], arguments: Mapping[str, Any]
    ) -> None:
        body = parse(endpoint.body, arguments)
        request = endpoint.to_request(body)
        with reported_as(partial(field_name, body)):
            self.prepared = prepare(model, request)
        self.streams = bool(body.get("stream"))
        self.unread: deque[Chunk] = deque()
        """The chunks that `add_chunks` has made and that the stream has not handed out."""
        self._writer = endpoint.writer(body, request.id, body.get("model") or model.name)

    def add_chunks(self, update: Update) -> None:
        for events in self.prepared.events(update):
            if (chunk := self._writer.chunk(events)) is not None:
                self.unread.append(chunk)

    def whole(self, updates: Iterable[Update]) -> Whole:
        return self._writer.whole(all_events(self.prepared, updates))
