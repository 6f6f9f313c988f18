"""From model files to their entries."""

import os
from collections.abc import Iterable
from pathlib import Path

from tokenmill.catalog.document import Document, read_document
from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.schema import VERSION, ModelEntry, ModelFile, first_repeated
from tokenmill.contracts.errors import BadRequestError, ConfigError

SUFFIXES = (".yaml", ".yml", ".json")


def is_model_file(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not os.path.isdir(name)


def read_model_file(path: Path) -> ModelFile:
    document = read_document(path)
    _check_version(document)
    file = parse(ModelFile, document.content, document.error)
    taken: set[str] = set()
    for index, entry in enumerate(file.models):
        if repeated := taken.intersection(entry.names()):
            raise document.error(("models", index), f"The name {min(repeated)!r} is taken.")
        taken.update(entry.names())
        _resolve_paths(entry, path.absolute().parent)
    return file


def entry_of(fields: object) -> ModelEntry:
    """For an entry that comes in a request."""
    return parse(ModelEntry, fields, lambda _, problem: BadRequestError(problem))


def refuse_repeated_names(entries: Iterable[ModelEntry]) -> None:
    if repeated := first_repeated([name for entry in entries for name in entry.names()]):
        raise ConfigError(f"Two models have the name {repeated!r}.")


def _check_version(document: Document) -> None:
    content = document.content
    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is int and version > VERSION:
        problem = f"The file has version {version}, and this tokenmill reads {VERSION}. Upgrade it."
        raise document.error(["version"], problem)


def _resolve_paths(entry: ModelEntry, folder: Path) -> None:
    """A relative path starts at the file, wherever the command runs."""

    def beside(name: str) -> str:
        is_path = name.startswith(".") or any(
            os.path.exists(folder / text) for text in (name, name.rpartition(":")[0] or name)
        )
        return os.path.normpath(folder / name) if is_path else name

    engine = entry.engine
    entry.model = beside(entry.model)
    entry.lora = {name: beside(path) for name, path in entry.lora.items()}
    engine.model = None
    engine.additional_models = [
        beside(draft) if isinstance(draft, str) else draft for draft in engine.additional_models
    ]
    if engine.kv_cache_dir is not None:
        engine.kv_cache_dir = str(folder / os.path.expanduser(engine.kv_cache_dir))
