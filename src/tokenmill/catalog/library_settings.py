"""The settings that are stored with a model of the library. A caller's options override them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.ollama_settings import Settings, settings_from_ollama
from tokenmill.catalog.schema import LibraryOrigin, ModelEntry
from tokenmill.config.engine import EngineConfig, merge_arguments
from tokenmill.contracts.errors import BadRequestError, ModelLoadError
from tokenmill.loaders.sources.local_model import LocalModel
from tokenmill.loaders.sources.locate import model_with_settings
from tokenmill.loading.options import LoadOptions


def settings_of(model: LocalModel) -> Settings:
    """Its own keys of an entry, and a note on each of Ollama's settings that has no effect."""
    if model.store != "Ollama":
        return Settings(dict(model.settings))
    layers = model.settings
    try:
        settings = settings_from_ollama(
            system=layers.get("system"),
            parameters=layers.get("params"),
            messages=layers.get("messages"),
            template=layers.get("template"),
            license=layers.get("license"),
        )
    except BadRequestError as error:
        raise ModelLoadError(f"Ollama's model {model.name} has a bad setting. {error}") from None
    if "adapter" in layers:
        settings.fields["adapter"] = layers["adapter"]
    if "projector" in layers:
        settings.fields["mmproj"] = layers["projector"]
    return Settings(without_unset(settings.fields), settings.notes)


def without_unset(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A null only undoes an inherited value."""
    kept = {key: value for key, value in fields.items() if value is not None}
    for section in kept.keys() & {"defaults", "engine"}:
        kept[section] = {key: value for key, value in kept[section].items() if value is not None}
    return kept


def entry_for(model: LocalModel) -> ModelEntry:
    """An entry that loads the model with its settings, whatever the working directory holds."""
    fields = {"name": model.name, "model": model.source, "aliases": list(model.aliases)}
    own = settings_of(model).fields
    return parse(ModelEntry, own | fields, lambda _, why: ModelLoadError(f"{model.name}: {why}"))


def with_library_settings(entry: ModelEntry) -> ModelEntry:
    """The entry with what it leaves open filled in by the library's model that it names."""
    model = model_with_settings(entry.model)
    return entry if model is None else _filled_in(entry, model)


def is_from_library(entry: ModelEntry) -> bool:
    return entry._origin is not None


def renewed(entry: ModelEntry) -> ModelEntry:
    """A new entry if the library's model behind this one has been replaced, and else the same."""
    if (origin := entry._origin) is None:
        return entry
    model = model_with_settings(origin.as_written.model)
    # Once a model is removed, its name may be a part of another model's.
    if model is None or model.name != origin.name or model.digest == origin.digest:
        return entry
    return _filled_in(origin.as_written, model)


def _filled_in(entry: ModelEntry, model: LocalModel) -> ModelEntry:
    stored = entry_for(model)
    update = _left_open(entry, stored, ModelEntry(model=entry.model)) | {
        "name": entry.name,
        "model": stored.model,
        "aliases": entry.aliases,
        "engine": replace(entry.engine, **_left_open(entry.engine, stored.engine, EngineConfig())),
        "defaults": stored.defaults | entry.defaults,
    }
    filled = entry.model_copy(update=update)
    filled._origin = LibraryOrigin(model.name, model.digest, entry)
    return filled


def options_with_settings(options: LoadOptions, model: LocalModel) -> LoadOptions:
    """As `with_library_settings`, for the options of an engine."""
    stored = entry_for(model).load_options()
    blank = LoadOptions(config=merge_arguments(None))
    config = replace(options.config, **_left_open(options.config, stored.config, blank.config))
    filled = replace(options, **_left_open(options, stored, blank))
    return replace(filled, config=merge_arguments(config))


def _left_open(given: object, stored: object, blank: object) -> dict[str, Any]:
    """The stored value of each field that `given` has left at its default."""
    return {
        name: value
        for name, value in vars(stored).items()
        if getattr(given, name) in (getattr(blank, name), [], (), {})
    }
