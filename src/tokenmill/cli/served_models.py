"""From the arguments of `tokenmill serve` to its models."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tokenmill.catalog.library_settings import settings_of, with_library_settings
from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.ollama_settings import settings_over
from tokenmill.catalog.reading import is_model_file, read_model_file, refuse_repeated_names
from tokenmill.catalog.schema import CLUSTER_KEYS, ModelEntry
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions, RegistryOptions
from tokenmill.config.option import options_of, read_size
from tokenmill.contracts.errors import ConfigError
from tokenmill.loaders.sources.local_model import LocalModel
from tokenmill.server.registry.budget import Budget
from tokenmill.server.registry.local import LocalModels
from tokenmill.server.registry.sources import GgufFolder, Library, is_collection
from tokenmill.server.registry.watched import ModelSource, WatchedModels
from tokenmill.server.settings import MIN_PROMPT_TOKENS, ServerSettings, TransferSettings
from tokenmill.system import variables

logger = logging.getLogger("tokenmill.server")

Value = TypeVar("Value")

_IDLE_SECONDS = 300
_SHORTEST_SECRET = 16


def served_models(
    arguments: Sequence[str],
    entry_fields: Mapping[str, Any],
    registry_options: Mapping[str, Any],
    settings: ServerSettings,
) -> LocalModels:
    """`entry_fields` has the flags that apply to each model that is named on the command line."""
    if (source := _source_of(arguments)) is not None:
        return _watched_models(source, entry_fields, RegistryOptions(**registry_options), settings)
    names = [argument for argument in arguments if not is_model_file(argument)]
    files = [read_model_file(Path(name), CLUSTER_KEYS) for name in arguments if is_model_file(name)]
    is_alone = len(names) == 1 and not files
    if not names:
        _refuse_model_flags(entry_fields)
    if len(names) > 1 and entry_fields.keys() & {"name", "lora"}:
        raise ConfigError("--served-model-name and --lora need one MODEL. Use a model file.")
    entries = [_entry({"model": name, "preload": is_alone, **entry_fields}) for name in names]
    entries += [entry for file in files for entry in file.models]
    refuse_repeated_names(entries)
    if settings.transfer is not None and len(entries) != 1:
        raise ConfigError("--kv-transfer-address needs a server of one model.")

    flagged = RegistryOptions(**registry_options)
    budgets = [read_size(file.memory_budget) for file in files]
    total = read_size(flagged.memory_budget) or _agreed(budgets, "memory_budget")
    idle = flagged.idle_seconds
    if idle is None:
        idle = _agreed([file.idle_seconds for file in files], "idle_seconds")
    if idle is None:
        idle = "never" if is_alone else _IDLE_SECONDS
    budget = None if is_alone and total is None else Budget(total)
    is_editable = settings.admin_key is not None
    return LocalModels(
        entries, budget, idle, settings.enable_tracing, is_alone, settings.transfer, is_editable
    )


def _source_of(arguments: Sequence[str]) -> ModelSource | None:
    if not arguments:
        return Library()
    folder = Path(os.path.expanduser(arguments[0]))
    return GgufFolder(folder) if len(arguments) == 1 and is_collection(folder) else None


def _watched_models(
    source: ModelSource,
    entry_fields: Mapping[str, Any],
    options: RegistryOptions,
    settings: ServerSettings,
) -> WatchedModels:
    if entry_fields.keys() & {"name", "lora", "adapter", "mmproj"} or settings.transfer is not None:
        raise ConfigError(
            "--served-model-name, --lora, --adapter, --mmproj and --kv-transfer-address "
            "need one MODEL."
        )
    _parsed({"model": "any", **entry_fields})  # A bad flag shows now, and not for each model.

    def entry_for(model: LocalModel) -> ModelEntry:
        own = settings_of(model)
        for note in own.notes:
            logger.info("%s: %s", model.name, note)
        fields = settings_over(own.fields, entry_fields)
        return _parsed(fields | {"name": model.name, "model": model.source})

    idle = _IDLE_SECONDS if options.idle_seconds is None else options.idle_seconds
    budget = Budget(read_size(options.memory_budget))
    return WatchedModels(source, entry_for, budget, idle, settings.enable_tracing)


def transfer_settings(
    address: str | None, prefill_url: str | None, min_prompt_tokens: int | None, api_key: str | None
) -> TransferSettings | None:
    if min_prompt_tokens is not None and prefill_url is None:
        raise ConfigError("--min-prompt-tokens needs --prefill-url.")
    if address is None:
        if prefill_url is not None:
            raise ConfigError("--prefill-url needs --kv-transfer-address, where the pages arrive.")
        return None
    host, port = _host_and_port(f"//{address}")
    if not host or port is None:
        raise ConfigError(f"--kv-transfer-address must be HOST:PORT, not {address!r}.")
    if prefill_url is not None:
        if (
            not prefill_url.startswith(("http://", "https://"))
            or not _host_and_port(prefill_url)[0]
        ):
            raise ConfigError("--prefill-url must be a URL such as http://10.0.0.2:8000.")
        prefill_url = prefill_url.rstrip("/").removesuffix("/v1")
    secret = variables.TRANSFER_SECRET.read().strip()
    if len(secret) < _SHORTEST_SECRET:
        raise ConfigError(
            f"Set {variables.TRANSFER_SECRET.name} to the same secret of {_SHORTEST_SECRET} or "
            "more characters for the prefill server and its decoders."
        )
    fewest = min_prompt_tokens or MIN_PROMPT_TOKENS
    return TransferSettings(host, port, secret, prefill_url, api_key, fewest)


def _host_and_port(url: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(url)
        return parts.hostname, parts.port
    except ValueError:
        return None, None


def _entry(fields: Mapping[str, Any]) -> ModelEntry:
    return with_library_settings(_parsed(fields))


def _parsed(fields: Mapping[str, Any]) -> ModelEntry:
    def fail(steps: object, problem: str) -> ConfigError:
        return ConfigError(problem.removeprefix("The file: "))

    return parse(ModelEntry, fields, fail)


def _refuse_model_flags(entry_fields: Mapping[str, Any]) -> None:
    given = {**entry_fields, **entry_fields["engine"]}
    defaults = vars(ModelOptions()) | vars(EngineConfig(mode="local"))
    options = {**options_of(ModelOptions), **options_of(EngineConfig)}
    flags = [
        declared.flag
        for name, declared in options.items()
        if given.get(name) not in (None, [], defaults[name])
    ]
    if "name" in given:
        flags.append("--served-model-name")
    if flags:
        raise ConfigError(f"{flags[0]} does not apply to a model file. Set it in the file.")


def _agreed(values: Sequence[Value | None], key: str) -> Value | None:
    given = {value for value in values if value is not None}
    if len(given) > 1:
        raise ConfigError(f"The model files give different values for {key}.")
    return next(iter(given), None)
