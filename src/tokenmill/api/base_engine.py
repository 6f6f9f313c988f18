"""What the synchronous and the asynchronous engine share."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

from typing_extensions import Self

from tokenmill.api.model_slot import ModelSlot
from tokenmill.api.token_ids import ConvTemplate, EngineTokenizer
from tokenmill.config.engine import EngineConfig, Mode, merge_arguments
from tokenmill.config.option import validate
from tokenmill.contracts.errors import ConfigError
from tokenmill.contracts.reply_form import ReasoningEffort
from tokenmill.loaders.sources.locate import model_with_settings
from tokenmill.loading.load import PreparedModel, prepare_model
from tokenmill.loading.options import LoadOptions


class BaseEngine:
    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        *,
        model_lib: str | None = None,
        mode: Mode | None = None,
        engine_config: EngineConfig | None = None,
        enable_tracing: bool = False,
        quantization: str | None = None,
        threads: int | None = None,
        lora: Mapping[str, str | os.PathLike[str]] | None = None,
        allow_media_hosts: Sequence[str] = (),
        system: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
        adapter: str | os.PathLike[str] | None = None,
        mmproj: str | os.PathLike[str] | None = None,
    ) -> None:
        """Load `model`: a library name, a folder, a GGUF file, `org/name[@rev][:tag]` or a URL.

        `mode` is "local" unless it is given here or in `engine_config`. `quantization` is "q4",
        "q5", "q6" or "q8"; without it the weights run as they are stored. `lora` has PEFT adapters
        by the names that a request's `model` gives. Images are fetched only from the allowed hosts.
        `system` and `reasoning_effort` apply to each chat that has none of its own. `chat_template`
        is a Jinja template or its file. `adapter` is a PEFT adapter that is merged into the model.
        `mmproj` is the vision projector of a GGUF model, if it does not lie beside that, or "none".
        """
        name = os.fspath(model)
        config = merge_arguments(engine_config, model=name, model_lib=model_lib, mode=mode)
        hosts = [allow_media_hosts] if isinstance(allow_media_hosts, str) else allow_media_hosts
        given = {
            "device": device,
            "quantization": quantization,
            "threads": threads,
            "lora": {} if lora is None else lora,
            "allow_media_hosts": tuple(hosts),
            "system": system,
            "chat_template": chat_template,
            "reasoning_effort": reasoning_effort,
            "adapter": adapter,
            "mmproj": mmproj,
        }
        options = LoadOptions(
            config=config, enable_tracing=enable_tracing, **validate(LoadOptions, given)
        )
        if name in options.lora:
            raise ConfigError(f"The adapter {name!r} has the name of its model. Give it another.")
        self._slot = ModelSlot(prepare_model(_with_own_settings(options)))

    @property
    def engine_config(self) -> EngineConfig:
        """The settings, with the inferred values filled in."""
        return deepcopy(self._slot.config)

    @property
    def device(self) -> str:
        """The device that was found, with its instruction set and threads."""
        return self._slot.get().device

    @property
    def adapters(self) -> list[str]:
        """The names of the LoRA adapters."""
        return list(self._slot.options.lora)

    @property
    def tokenizer(self) -> EngineTokenizer:
        return EngineTokenizer(self._slot.get())

    @property
    def conv_template(self) -> ConvTemplate:
        return ConvTemplate(self._slot.get())

    @property
    def max_input_sequence_length(self) -> int:
        """The context window: prompt and reply together have at most this many tokens."""
        return self._slot.get().context_window

    def check(self) -> None:
        """Raise EngineDeadError or EngineClosedError if the engine cannot take requests."""
        self._slot.get()

    def trace(self, request_id: str | None = None) -> list[dict[str, Any]]:
        """The events of one recent request, or of all, in Chrome's trace format."""
        traces = self._slot.get().loop.core.traces
        if traces is None:
            raise ConfigError("Tracing is off. Create the engine with enable_tracing=True.")
        return traces.events(request_id)

    def reset(self) -> None:
        """Abort every request, empty the prefix cache and zero the metrics. The tiers stay."""
        self._slot.reset()

    def unload(self) -> None:
        """Free the model's memory. Requests that are running raise EngineClosedError."""
        self._slot.unload()

    def reload(self, engine_config: EngineConfig | None = None) -> None:
        """Load the model again, with new settings if they are given. Revives a dead engine.

        If the new settings are refused, the old ones stay in force.
        """
        options = self._slot.options
        if engine_config is not None:
            kept = {
                name: getattr(engine_config, name, None) or getattr(options.config, name)
                for name in ("model", "mode")
            }
            config = merge_arguments(engine_config, **kept)
            options = _with_own_settings(replace(options, config=config))
        self._slot.reload(options)

    def terminate(self) -> None:
        """Stop for good. Calling it again does nothing."""
        self._slot.terminate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()


def _with_own_settings(options: LoadOptions) -> LoadOptions:
    """A model of the library may bring a system prompt and other settings."""
    if (model := model_with_settings(str(options.config.model))) is None:
        return options
    from tokenmill.catalog.library_settings import options_with_settings  # It is slow to import.

    return options_with_settings(options, model)


SomeEngine = TypeVar("SomeEngine", bound=BaseEngine)


def start_engine(kind: type[SomeEngine], prepared: PreparedModel) -> SomeEngine:
    """Make an engine of a prepared model. A server makes room between preparing and loading."""
    engine = kind.__new__(kind)
    engine._slot = ModelSlot(prepared)
    return engine
