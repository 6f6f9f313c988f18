"""Collects the results of many calls that run together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

from tokenmill.api.call import Call, Chunk, Whole
from tokenmill.api.loading import LoadedModel
from tokenmill.api.options import with_extra_body
from tokenmill.contracts.errors import BadRequestError, GenerationError
from tokenmill.contracts.request import Update

MakeCall = Callable[[LoadedModel, Mapping[str, Any]], Call[Whole, Chunk]]


def prepare_batch(
    make_call: MakeCall[Whole, Any],
    model: LoadedModel,
    field: str,
    inputs: Iterable[object],
    options: Mapping[str, Any],
) -> list[Call[Whole, Any]]:
    """Check every input before any of them runs."""
    if isinstance(inputs, str):
        raise BadRequestError("A batch takes a list of inputs, not one string.", field)
    for name in ("stream", "request_id"):
        if with_extra_body(options).get(name):
            raise BadRequestError(f"A batch does not take {name}.", name)
    calls = []
    for index, value in enumerate(inputs):
        try:
            calls.append(make_call(model, {**options, field: value}))
        except BadRequestError as error:
            error.args = (f"Input {index} of the batch: {error}",)
            raise
    return calls


class BatchResults(Generic[Whole]):
    def __init__(self, calls: Sequence[Call[Whole, Any]]) -> None:
        self._calls = {call.request.id: call for call in calls}
        self._updates: dict[str, list[Update]] = {request_id: [] for request_id in self._calls}
        self._results: dict[str, Whole | GenerationError] = {}

    def add(self, update: Update) -> None:
        """A request that failed alone gets its error as its result. Other errors are raised."""
        request_id = update.request_id
        self._updates[request_id].append(update)
        if isinstance(update.error, GenerationError):
            self._results[request_id] = update.error
        elif update.error is not None:
            raise update.error
        elif update.is_last:
            self._results[request_id] = self._calls[request_id].whole(self._updates.pop(request_id))

    def in_order(self) -> list[Whole | GenerationError]:
        return [self._results[request_id] for request_id in self._calls]
