"""Holds an engine's model through unloads and reloads."""

import threading
import weakref

from tokenmill.api.loading import LoadedModel, LoadOptions, load_model
from tokenmill.contracts.errors import EngineClosedError

_UNLOADED = "The model is unloaded. Call reload() first."
_TERMINATED = "The engine was terminated."


class ModelSlot:
    """The model stops when the last engine or stream that refers to its slot is gone."""

    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self._lock = threading.RLock()
        self._terminated = False
        self._model: LoadedModel | None = None
        self._load(options)

    def get(self) -> LoadedModel:
        model = self._model
        if model is None:
            raise EngineClosedError(_TERMINATED if self._terminated else _UNLOADED)
        model.loop.check()
        return model

    def abort(self, request_id: str) -> None:
        if (model := self._model) is not None:
            model.loop.abort(request_id)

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
            self.unload()
            self._load(options)

    def terminate(self) -> None:
        with self._lock:
            self._terminated = True
            self.unload()

    def _load(self, options: LoadOptions) -> None:
        model = load_model(options)
        # Also runs at exit, so that the interpreter never ends in the middle of a native call.
        self._finalizer = weakref.finalize(self, model.loop.close, _TERMINATED)
        self.options, self.config, self._model = options, model.config, model
