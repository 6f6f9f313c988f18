"""The library: every model on this machine, by name. docs/models.md describes it.

`loaders.sources` knows the stores and their files. This adds each model's own settings.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.backends.cpu import packed_cache
from tokenmill.catalog.library_settings import entry_for, settings_of, without_unset
from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.ollama_settings import settings_over
from tokenmill.catalog.schema import ModelEntry
from tokenmill.catalog.summary import Summary, describe
from tokenmill.contracts.errors import BadRequestError, LibraryError
from tokenmill.loaders.sources import created, modelscope, names
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loaders.sources.hub_name import parse_hub_name
from tokenmill.loaders.sources.local_model import LocalModel, model_at
from tokenmill.loaders.sources.locate import as_path, fetch, locate, resolve_name
from tokenmill.loaders.sources.names import find, list_models
from tokenmill.loaders.sources.removal import remove_files
from tokenmill.loaders.sources.short_names import expand_short_name
from tokenmill.loading.architectures import ARCHITECTURE_CHECK
from tokenmill.loading.own_template import read_template
from tokenmill.loading.packed_entries import packed_entries, weight_inodes
from tokenmill.system.progress import OnProgress, reporting_downloads
from tokenmill.system.storage import home

__all__ = [
    "LocalModel",
    "Removal",
    "Summary",
    "change_mark",
    "copy",
    "create",
    "describe",
    "entry_for",
    "find",
    "find_base",
    "list_models",
    "pull",
    "remove",
    "settings_of",
]


@dataclass(frozen=True)
class Removal:
    name: str
    freed: int
    """The bytes of its files and of its packed weights."""
    note: str
    """Why its files still take space, or nothing."""


def change_mark() -> bytes:
    """It differs after each pull, create and remove, so a server need not scan to learn of them."""
    try:
        return _mark_file().read_bytes()
    except OSError:
        return b""


@contextlib.contextmanager
def _marking_change() -> Iterator[None]:
    yield
    with contextlib.suppress(OSError):  # A server then sees the change at its next scan.
        home().mkdir(parents=True, exist_ok=True)
        _mark_file().write_text(uuid.uuid4().hex, "utf-8")


def _mark_file() -> Path:
    return home() / "library-change"


@_marking_change()
def pull(name: str, on_progress: OnProgress | None = None, hub_only: bool = False) -> LocalModel:
    """Downloads a model, or a newer commit of it. A copy in another program's store stays in use.

    The name is never a path, nor a part of a name. With `hub_only` it is no URL either.
    The download stops if `on_progress` raises, and the next one goes on from there.
    """
    meaning = names.meaning_of(name, exact=True)
    if isinstance(meaning, LocalModel) and meaning.store != "hub":
        if not meaning.path.exists():
            with reporting_downloads(on_progress):
                fetch(meaning.source, check=ARCHITECTURE_CHECK)
        return find(meaning.name, exact=True)
    source = meaning if isinstance(meaning, str) else _branch_of(meaning)
    if hub_only and not parse_hub_name(source.removeprefix(modelscope.PREFIX)):
        raise LibraryError(f"{without_secrets(name)!r} is not the name of a model on the Hub.")
    with reporting_downloads(on_progress):
        path = fetch(source, check=ARCHITECTURE_CHECK, update=True)
    return _listed_at(path) or model_at(without_secrets(name), path)


def _branch_of(model: LocalModel) -> str:
    """A cached model's name on the hub, in the hub's own letter case."""
    on_hub = parse_hub_name(model.source)
    if on_hub is None or model.repository is None:
        return model.source
    return f"hf://{on_hub.repository}" + (f":{on_hub.tag}" if on_hub.tag else "")


def _listed_at(path: Path) -> LocalModel | None:
    """The library's model with these files, and no settings of its own."""
    plain = (model for model in list_models() if model.store not in ("created", "Ollama"))
    return next((model for model in plain if model.path == path), None)


def find_base(name: str) -> LocalModel | Path:
    """The base that any name of a model gives to `create`. It is downloaded if need be."""
    if path := as_path(name):
        return path
    meaning = resolve_name(name)
    if isinstance(meaning, LocalModel):
        return meaning
    path = locate(expand_short_name(name) or name, check=ARCHITECTURE_CHECK)
    return _listed_at(path) or path


@_marking_change()
def create(name: str, base: LocalModel | Path, settings: Mapping[str, Any]) -> LocalModel:
    """Stores `base` under a name, with keys of a model file's entry over the base's own settings.

    It replaces a created model of that name. Raises BadRequestError for an unusable setting.
    """
    created.check_name(name)
    inherited: Mapping[str, Any] = {}
    if isinstance(base, LocalModel):
        source, inherited = base.source, settings_of(base).fields
    else:
        source = os.path.abspath(base)
    own = {key: value for key, value in settings.items() if key not in ("name", "model")}
    fields = without_unset(settings_over(inherited, own))
    fields.pop("aliases", None)
    if "chat_template" in fields:
        fields["chat_template"] = read_template(fields["chat_template"])
    fields = {"model": source, **fields}
    parse(ModelEntry, fields, lambda _, problem: BadRequestError(problem), "The model")

    paths = {"model": locate(source, check=ARCHITECTURE_CHECK)}
    describe(model_at(name, paths["model"]))  # It refuses a file that is no model.
    for role, other in created.sources_of(fields).items():
        if role == "mmproj" and not os.path.isfile(other):
            raise BadRequestError(f"mmproj names {other}, which is not a file.")
        if role != "model":
            paths[role] = locate(other)
    # People also export their own models into LM Studio's folder.
    downloads = [one.path for one in list_models() if one.store not in ("created", "LM Studio")]
    return created.store(name, fields, paths, downloads)


def copy(source: str, name: str, exact: bool = False) -> LocalModel:
    return create(name, find(source, exact), {})


@_marking_change()
def remove(name: str, exact: bool = False) -> Removal:
    """Raises LibraryError, and changes nothing, where the files are another program's."""
    model = find(name, exact)
    is_there = model.path.exists()
    packed, weights = packed_entries([model.path])[model.path], weight_inodes(model.path)
    freed, note = remove_files(model), ""
    if is_there and freed < model.size / 2:
        note = "Its weights stay on the disk, where another model or file shares them."
    sharing = [one for one in list_models() if weights & weight_inodes(one.path)] if packed else []
    for entry in packed:
        if sharing:
            packed_cache.relabel(entry.path, str(sharing[0].path))
        else:
            freed += entry.path.stat().st_size
            packed_cache.remove(entry.path)
    return Removal(model.name, freed, note)
