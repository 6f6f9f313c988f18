"""Holds an engine's model through unloads and reloads."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenmill.api.call import Call
from tokenmill.api.loading import LoadedModel, load_model
from tokenmill.api.preparation import PreparedModel, prepare_model
from tokenmill.api.runnable import LoadOptions
from tokenmill.contracts.errors import BadRequestError, EngineClosedError, TokenmillError

_UNLOADED = "The model is unloaded. Call reload() first."
_TERMINATED = "The engine was terminated."


@dataclass(eq=False)
class Arrival:
    """A request that is being tokenized or prefilled elsewhere, and so is unknown to the loop."""

    request_id: object
    is_aborted: bool = False


Prefiller = Callable[[Call[Any, Any], Arrival], contextlib.AbstractAsyncContextManager[None]]
"""Brings a call's KV cache from another worker. The call is submitted within the context."""


def prefill_here(
    call: Call[Any, Any], arrival: Arrival
) -> contextlib.AbstractAsyncContextManager[None]:
    return contextlib.nullcontext()


class ModelSlot:
    """The model stops when the last engine or stream that refers to its slot is gone."""

    def __init__(self, prepared: PreparedModel) -> None:
        self._lock = threading.RLock()
        self._terminated = False
        self._model: LoadedModel | None = None
        self._arrivals: set[Arrival] = set()
        self.prefiller: Prefiller = prefill_here
        self._load(prepared)

    def get(self) -> LoadedModel:
        model = self._model
        if model is None:
            raise EngineClosedError(_TERMINATED if self._terminated else _UNLOADED)
        model.loop.check()
        return model

    @contextlib.contextmanager
    def arrival(self, request_id: object) -> Iterator[Arrival]:
        arrival = Arrival(request_id)
        self._arrivals.add(arrival)
        try:
            yield arrival
        finally:
            self._arrivals.discard(arrival)

    def abort(self, request_id: str) -> None:
        if not isinstance(request_id, str):
            kind = type(request_id).__name__
            raise BadRequestError(f"request_id must be a string, not {kind}.", "request_id")
        for arrival in self._arrivals.copy():
            arrival.is_aborted |= arrival.request_id == request_id
        if (model := self._model) is not None:
            model.loop.abort(request_id)

    def reset(self) -> None:
        for arrival in self._arrivals.copy():
            arrival.is_aborted = True
        self.get().loop.reset()

    def unload(self) -> None:
        with self._lock:
            model, self._model = self._model, None
            if model is not None:
                self._finalizer.detach()
                model.loop.close(_TERMINATED if self._terminated else _UNLOADED)

    def reload(self, options: LoadOptions) -> None:
        with self._lock:
            if self._terminated:
                raise EngineClosedError(_TERMINATED)
            was_loaded = self._model is not None
            self.unload()
            try:
                self._load(prepare_model(options))
            except TokenmillError:
                if was_loaded and options != self.options:
                    self._load(prepare_model(self.options))
                raise

    def terminate(self) -> None:
        with self._lock:
            self._terminated = True
            self.unload()

    def _load(self, prepared: PreparedModel) -> None:
        model = load_model(prepared)
        # Also runs at exit, so that the interpreter never ends in the middle of a native call.
        self._finalizer = weakref.finalize(self, model.loop.close, _TERMINATED)
        self.options: LoadOptions = prepared.options
        self.config, self._model = model.config, model
