"""Runs many calls together, and gives each result as it finishes.

Inputs are read only as the engine gets room for them, so memory does not grow with their number.
"""

import contextlib
import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tokenmill.api.calls import ApiCall
from tokenmill.api.model_slot import ModelSlot
from tokenmill.api.openai.endpoints import Endpoint
from tokenmill.api.openai.from_events import Whole
from tokenmill.api.openai.schema import parse, with_extra_body
from tokenmill.api.subscription import Updates
from tokenmill.contracts.errors import BadRequestError, GenerationError, reported_as
from tokenmill.contracts.request import Update
from tokenmill.frontend.model import LoadedModel
from tokenmill.system.progress import progress_bar

logger = logging.getLogger(__name__)

Key = TypeVar("Key")
Arguments = Mapping[str, Any]
"""The keywords of one `create` call."""
Failure = BadRequestError | GenerationError
"""What ends one input of a batch, and leaves the others running."""

# Encoders batch by tokens and not by sequences, so they need many inputs to fill a step.
_FEWEST_IN_FLIGHT = 256
# No further prompt is tokenized ahead once those in flight hold this many tokens.
_MOST_TOKENS_IN_FLIGHT = 2**20
_LIMITS = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True)
class Row(Generic[Key, Whole]):
    """One call of a batch. Its result comes back with its `key`."""

    key: Key
    endpoint: Endpoint[Whole, Any]
    arguments: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """The batch's options, for those that `arguments` leaves out."""
    label: str = ""
    """Stands ahead of the message if the arguments are refused."""


def rows_of(
    endpoint: Endpoint[Whole, Any],
    kind: type,
    field: str,
    inputs: Iterable[object],
    options: Mapping[str, Any],
) -> Iterator[Row[int, Whole]]:
    """Each input is the argument `field`, or a mapping of that and its own options.

    The shared `options`, whose type is `kind`, are checked at once.
    """
    if isinstance(inputs, str | Mapping):
        given = "string" if isinstance(inputs, str) else "mapping"
        raise BadRequestError(f"A batch takes a list of inputs, not one {given}.", field)
    _refuse_single_options(options)
    shared = _flattened(options)
    parse(kind, {name: value for name, value in shared.items() if name != "stream"})

    def row(index: int, given: object) -> Row[int, Whole]:
        own = given if isinstance(given, Mapping) else {field: given}
        return Row(index, endpoint, own, shared, f"Input {index} of the batch: ")

    return (row(index, given) for index, given in enumerate(inputs))


def _flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are set, with the keys of `extra_body` among them."""
    plain = {name: value for name, value in with_extra_body(arguments).items() if value is not None}
    if isinstance(plain.get("extra_body"), Mapping):
        del plain["extra_body"]
    return plain


def _refuse_single_options(arguments: Mapping[str, Any]) -> None:
    for name in ("stream", "request_id"):
        if with_extra_body(arguments).get(name):
            raise BadRequestError(f"A batch does not take {name}.", name)


def call_of(model: LoadedModel, row: Row[Any, Whole]) -> ApiCall[Whole, Any] | Failure:
    """Validates and tokenizes a row."""
    try:
        with reported_as(lambda path: path, row.label):
            _refuse_single_options(row.arguments)
            own, defaults = _flattened(row.arguments), row.defaults
            if any(name in own for name in _LIMITS):  # It replaces a limit of either spelling.
                defaults = {name: defaults[name] for name in defaults if name not in _LIMITS}
            return ApiCall(model, row.endpoint, {**defaults, **own})
    except (BadRequestError, GenerationError) as error:
        return error.with_traceback(None)


class CallsInFlight(Generic[Key, Whole]):
    """The calls of a batch that have been submitted and have not finished."""

    def __init__(self, model: LoadedModel) -> None:
        self._most = max(_FEWEST_IN_FLIGHT, 2 * (model.config.max_num_sequence or 1))
        self._calls: dict[str, tuple[Key, ApiCall[Whole, Any], list[Update]]] = {}
        self._tokens = 0

    @property
    def is_full(self) -> bool:
        count = len(self._calls)
        return count >= self._most or (count > 1 and self._tokens >= _MOST_TOKENS_IN_FLIGHT)

    def add(self, key: Key, call: ApiCall[Whole, Any]) -> None:
        self._calls[call.prepared.engine_request.id] = (key, call, [])
        self._tokens += call.prepared.prompt_tokens

    def finished_by(self, update: Update) -> tuple[Key, Whole | Failure] | None:
        """The result that this update completes. An error of the whole engine is raised."""
        key, call, updates = self._calls[update.request_id]
        updates.append(update)
        if not update.is_last:
            return None
        del self._calls[update.request_id]
        self._tokens -= call.prepared.prompt_tokens
        try:
            return key, call.whole(updates)
        except (BadRequestError, GenerationError) as error:
            return key, error.with_traceback(None)


def as_completed(
    slot: ModelSlot, rows: Iterable[Row[Key, Whole]]
) -> Generator[tuple[Key, Whole | Failure], None, None]:
    """Closing the generator, or dropping it, aborts the calls in flight."""
    model = slot.get()
    in_flight = CallsInFlight[Key, Whole](model)
    with contextlib.closing(Updates(slot, [], streams=False)) as updates:
        for row in rows:
            if isinstance(call := call_of(model, row), ApiCall):
                updates.add(call.prepared)
                in_flight.add(row.key, call)
            else:
                yield row.key, call
            while in_flight.is_full or updates.has_unread:
                if finished := in_flight.finished_by(next(updates)):
                    yield finished
        yield from filter(None, map(in_flight.finished_by, updates))


class OrderedResults(Generic[Whole]):
    """Collects a batch's results by index. An exception that ends the batch gets those so far."""

    def __init__(self, inputs: Iterable[object], progress: bool) -> None:
        self._total = len(inputs) if isinstance(inputs, Sized) else None
        self._results: dict[int, Whole | Failure] = {}
        self._bar = progress_bar("Generating", self._total or 0, "prompt", shown=progress)

    def add(self, index: int, result: Whole | Failure) -> None:
        self._results[index] = result
        self._bar.update()

    def all(self) -> list[Whole | Failure]:
        return [self._results[index] for index in range(len(self._results))]

    def __enter__(self) -> "OrderedResults[Whole]":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.close()
        if error is None:
            return
        count = self._total or max(self._results, default=-1) + 1
        vars(error)["results"] = [self._results.get(index) for index in range(count)]
        if self._results:
            logger.warning(
                "The batch stopped after %d results. They are in the exception's `results`, "
                "which an interactive session has as sys.last_value.results.",
                len(self._results),
            )
