"""From model files to their entries."""

import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from tokenmill.catalog import llm_inference, wde
from tokenmill.catalog.document import Document, read_document
from tokenmill.catalog.library_settings import with_library_settings
from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.schema import SERVER_KEYS, VERSION, ModelEntry, ModelFile, first_repeated
from tokenmill.config.models import NO_PROJECTOR
from tokenmill.contracts.errors import BadRequestError, ConfigError
from tokenmill.loading.own_template import is_template_text, read_template

logger = logging.getLogger(__name__)

_SUFFIXES = (".yaml", ".yml", ".json")


def is_model_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not os.path.isdir(name)


def read_entries(paths: Iterable[Path]) -> list[ModelEntry]:
    """The entries to deploy on a cluster, from files and from the folders that hold them."""
    files = [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]
    entries = [entry for file in files for entry in read_model_file(file, SERVER_KEYS).models]
    refuse_repeated_names(entries)
    for entry in entries:
        if entry.chat_template is not None:  # The text travels, so that no node needs the file.
            entry.chat_template = read_template(entry.chat_template)
    return entries


def read_model_file(path: Path, ineffective_keys: Collection[str] = ()) -> ModelFile:
    """Read a file, and warn of its `ineffective_keys`, which do nothing where the models run."""
    file, unused = model_file_of(read_document(path), ineffective_keys)
    if unused:
        logger.warning("%s: these settings have no effect here: %s.", path, ", ".join(unused))
    for entry in file.models:
        if entry.prefill is not None and "prefill" in ineffective_keys:
            logger.warning(
                "%s runs in one process here, which does both prefill and decode. "
                "`tokenmill deploy` gives it its prefill pool.",
                entry.name,
            )
        _resolve_paths(entry, path.absolute().parent)
    file.models = list(map(with_library_settings, file.models))
    return file


def model_file_of(
    document: Document, ineffective_keys: Collection[str]
) -> tuple[ModelFile, list[str]]:
    """A model file in our form, llm-inference's or wde's, and its settings without effect."""
    if llm_inference.is_llm_inference(document.content):
        entries, unused = llm_inference.convert(document)
        file = ModelFile(version=1, models=entries)
    elif wde.is_wde(document.content):
        entries, unused = wde.convert(document)
        file = ModelFile(version=1, models=entries)
    else:
        _check_version(document)
        file, unused = parse(ModelFile, document.content, document.error), []
    taken: set[str] = set()
    for index, entry in enumerate(file.models):
        if repeated := taken.intersection(entry.names()):
            raise document.error(("models", index), f"The name {min(repeated)!r} is taken.")
        taken.update(entry.names())
    given = file.model_fields_set.union(*(entry.model_fields_set for entry in file.models))
    return file, unused + [key for key in ineffective_keys if key in given]


def entry_of(fields: object) -> ModelEntry:
    """Validate an entry that comes in a request."""
    entry = parse(ModelEntry, fields, lambda _, problem: BadRequestError(problem), "The entry")
    return with_library_settings(entry)


def refuse_repeated_names(entries: Iterable[ModelEntry]) -> None:
    if repeated := first_repeated(name for entry in entries for name in entry.names()):
        raise ConfigError(f"Two models have the name {repeated!r}.")


def _files_in(folder: Path) -> list[Path]:
    """The model files in a folder. Hidden files belong to editors and other programs."""

    def is_hidden(path: Path) -> bool:
        return any(part.startswith(".") for part in path.relative_to(folder).parts)

    files = [path for path in folder.rglob("*") if is_model_file(str(path)) and not is_hidden(path)]
    if not files:
        raise ConfigError(f"{folder} holds no file that ends in {', '.join(_SUFFIXES)}.")
    return sorted(files)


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
    entry.lora = {name: beside(os.fspath(path)) for name, path in entry.lora.items()}
    engine.model = None
    engine.additional_models = [
        beside(draft) if isinstance(draft, str) else [beside(draft[0]), *draft[1:]]
        for draft in engine.additional_models
    ]
    if engine.kv_cache_dir is not None:
        engine.kv_cache_dir = str(folder / os.path.expanduser(engine.kv_cache_dir))
    if entry.adapter is not None:
        entry.adapter = beside(os.fspath(entry.adapter))
    if entry.mmproj is not None and entry.mmproj != NO_PROJECTOR:
        entry.mmproj = str(folder / os.path.expanduser(entry.mmproj))
    if entry.chat_template is not None and not is_template_text(entry.chat_template):
        entry.chat_template = str(folder / os.path.expanduser(entry.chat_template))
