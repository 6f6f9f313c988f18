"""MLC LLM's engine for programs that can pass only strings."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self, Unpack

from tokenmill.api.metrics import EngineMetrics
from tokenmill.api.openai.from_events import usage_of
from tokenmill.api.openai.results import ChatCompletionChunk
from tokenmill.api.openai.schema import ChatBody, ChatOptions, Messages
from tokenmill.api.sync_engine import Engine, Stream
from tokenmill.config.engine import EngineConfig, Mode
from tokenmill.contracts.errors import (
    BadRequestError,
    ConfigError,
    EngineClosedError,
    TokenmillError,
)
from tokenmill.contracts.request import RequestStats

logger = logging.getLogger(__name__)

Callback = Callable[[str], object]

# DLPack's numbers, which MLC LLM's callers pass.
_DEVICE_TYPES = {1: "cpu", 2: "cuda", 7: "vulkan", 8: "metal", 10: "rocm"}


@dataclass(frozen=True)
class _Completions:
    _engine: Engine

    def create(
        self, *, messages: Messages, stream: bool = True, **options: Unpack[ChatOptions]
    ) -> Stream[ChatCompletionChunk]:
        if not stream:
            raise BadRequestError("JSONFFIEngine only streams. Use Engine instead.", "stream")
        return self._engine.chat.completions.create(messages=messages, stream=True, **options)


@dataclass(frozen=True)
class _Chat:
    completions: _Completions


class JSONFFIEngine:
    """Requests are JSON text, and a callback gets each reply as JSON arrays of chunks."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        device: str = "auto",
        *,
        model_lib: str | None = None,
        mode: Mode | None = None,
        engine_config: EngineConfig | None = None,
    ) -> None:
        """Without a `model`, `reload` names one."""
        self._device = device
        self._engine: Engine | None = None
        self._callback: Callback | None = None
        self._callback_lock = threading.RLock()
        self._last_error = ""
        self._exited = threading.Event()
        if model is not None:
            self._engine = Engine(
                model, device, model_lib=model_lib, mode=mode, engine_config=engine_config
            )

    @property
    def chat(self) -> _Chat:
        return _Chat(_Completions(self._loaded()))

    def init_background_engine(
        self, device_type: int | str, device_id: int, callback: Callback
    ) -> None:
        """The device applies from the next `reload`. The callback is never run twice at once."""
        if isinstance(device_type, int) and device_type not in _DEVICE_TYPES:
            raise ConfigError(f"device_type must be a name or one of {_DEVICE_TYPES}.")
        name = _DEVICE_TYPES[device_type] if isinstance(device_type, int) else device_type
        self._device = f"{name}:{device_id}" if device_id else name
        self._callback = callback

    def reload(self, engine_config_json: str) -> None:
        """Load the `model` of an EngineConfig in place of the present one."""
        config = EngineConfig.from_json(engine_config_json)
        if config.model is None:
            raise ConfigError("The engine's config must name a model.")
        self.unload()
        self._engine = Engine(config.model, self._device, engine_config=config)

    def unload(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.terminate()

    def reset(self) -> None:
        self._loaded().reset()

    def chat_completion(self, request_json: str, request_id: str) -> bool:
        """Whether the request was accepted. Either way its last chunk has the usage."""
        if self._callback is None:
            raise ConfigError("Give a callback to init_background_engine first.")
        try:
            chunks = self._start(request_json, request_id)
        except TokenmillError as error:
            self._fail(request_id, error)
            return False
        threading.Thread(target=self._relay, args=(request_id, chunks), daemon=True).start()
        return True

    def abort(self, request_id: str) -> None:
        if (engine := self._engine) is not None:
            engine.abort(request_id)

    def get_last_error(self) -> str:
        return self._last_error

    def run_background_loop(self) -> None:
        """The engine has threads of its own, so this only waits for `exit_background_loop`."""
        self._exited.wait()

    run_background_stream_back_loop = run_background_loop

    def exit_background_loop(self) -> None:
        self._exited.set()

    def metrics(self) -> EngineMetrics:
        return self._loaded().metrics()

    def terminate(self) -> None:
        self.unload()
        self.exit_background_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def _loaded(self) -> Engine:
        if (engine := self._engine) is None:
            raise EngineClosedError("No model is loaded. Call reload() first.")
        return engine

    def _start(self, request_json: str, request_id: str) -> Iterator[ChatCompletionChunk]:
        try:
            request = json.loads(request_json)
        except (ValueError, RecursionError) as error:
            raise BadRequestError(f"The request is not valid JSON: {error}.") from None
        if not isinstance(request, dict):
            raise BadRequestError("The request must be a JSON object.")
        debug = request.pop("debug_config", None)
        if not isinstance(extra := request.get("extra_body") or {}, dict):
            raise BadRequestError("extra_body must be an object.", "extra_body")
        # The id and the streaming are this engine's to set, also against extra_body.
        own = {"request_id": request_id, "stream": True, "stream_options": {"include_usage": True}}
        request["extra_body"] = {"debug_config": debug} | extra | own
        if unknown := request.keys() - ChatBody.__annotations__.keys():
            raise BadRequestError.at(min(unknown), " is not a known argument.")
        chunks: Iterator[ChatCompletionChunk] = self._loaded().chat.completions.create(**request)
        return chunks

    def _relay(self, request_id: str, chunks: Iterator[ChatCompletionChunk]) -> None:
        try:
            for chunk in chunks:
                self._send([chunk.model_dump()])
        except TokenmillError as error:
            self._fail(request_id, error)

    def _fail(self, request_id: str, error: Exception) -> None:
        self._last_error = str(error)
        envelope = ChatCompletionChunk(id="", created=int(time.time()), model="", choices=[])
        empty = envelope.model_dump() | {"id": request_id}
        delta = {"role": "assistant", "content": str(error)}
        choice = {"index": 0, "delta": delta, "finish_reason": "error"}
        usage = usage_of(RequestStats(prompt_tokens=0)).model_dump()
        self._send([empty | {"choices": [choice]}, empty | {"usage": usage}])

    def _send(self, chunks: list[dict[str, Any]]) -> None:
        assert self._callback is not None
        with self._callback_lock:
            try:
                self._callback(json.dumps(chunks))
            except Exception:  # The request must still reach its last chunk.
                logger.exception("The callback of JSONFFIEngine failed.")
