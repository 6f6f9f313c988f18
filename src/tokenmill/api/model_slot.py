"""Holds an engine's model through unloads and reloads."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tokenmill.api.facts import use_of
from tokenmill.contracts.errors import (
    BadRequestError,
    EngineClosedError,
    GenerationError,
    TokenmillError,
)
from tokenmill.frontend.model import LoadedModel, load_model
from tokenmill.frontend.prepared import PreparedRequest
from tokenmill.loading.fingerprint import Fingerprint
from tokenmill.loading.load import PreparedModel, prepare_model
from tokenmill.loading.options import LoadOptions

_UNLOADED = "The model is unloaded. Call reload() first."
_TERMINATED = "The engine was terminated."


@dataclass(eq=False)
class PendingRequest:
    """A request that is being tokenized or prefilled elsewhere, and so is unknown to the loop."""

    request_id: object
    is_aborted: bool = False

    def check(self) -> None:
        if self.is_aborted:
            raise GenerationError("The request was aborted.")


Prefiller = Callable[
    [PreparedRequest, PendingRequest], contextlib.AbstractAsyncContextManager[None]
]
"""Fetches a request's KV cache from a prefill worker. Submit the request inside the context."""


def prefill_here(
    prepared: PreparedRequest, pending: PendingRequest
) -> contextlib.AbstractAsyncContextManager[None]:
    return contextlib.nullcontext()


class ModelSlot:
    """An engine's current model. It stops when no engine or stream refers to the slot any more."""

    def __init__(self, prepared: PreparedModel) -> None:
        self._lock = threading.RLock()
        self._terminated = False
        self._model: LoadedModel | None = None
        self._pending: set[PendingRequest] = set()
        self.prefiller: Prefiller = prefill_here
        self._load(prepared)

    def get(self) -> LoadedModel:
        model = self._model
        if model is None:
            raise EngineClosedError(_TERMINATED if self._terminated else _UNLOADED)
        model.loop.check()
        return model

    @contextlib.contextmanager
    def pending(self, request_id: object) -> Iterator[PendingRequest]:
        pending = PendingRequest(request_id)
        self._pending.add(pending)
        try:
            yield pending
        finally:
            self._pending.discard(pending)

    def abort(self, request_id: str) -> None:
        if not isinstance(request_id, str):
            kind = type(request_id).__name__
            raise BadRequestError(f"request_id must be a string, not {kind}.", "request_id")
        for pending in self._pending.copy():
            pending.is_aborted |= pending.request_id == request_id
        if (model := self._model) is not None:
            model.loop.abort(request_id)

    def reset(self) -> None:
        for pending in self._pending.copy():
            pending.is_aborted = True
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
        fingerprint = Fingerprint(prepared)
        model = load_model(prepared)
        # Also runs at exit, so that the interpreter never ends in the middle of a native call.
        self._finalizer = weakref.finalize(self, model.loop.close, _TERMINATED)
        self.options: LoadOptions = prepared.options
        self.fingerprint, self.use = fingerprint, use_of(prepared)
        self.config, self._model = model.config, model
