"""The models that `create` and `cp` have made, in the user's data directory.

Each has a folder, library/NAME, which holds a model file with one entry. Hard links to its
weights lie beside that, so they take no more space, and stay when the original is deleted.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tokenmill.contracts.errors import LibraryError, ModelLoadError
from tokenmill.loaders.files import read_json
from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.sources import hub, selection
from tokenmill.loaders.sources.hub_name import parse_hub_name
from tokenmill.loaders.sources.local_model import LocalModel, plain_name, size_of
from tokenmill.system.storage import data_home, write_atomically

logger = logging.getLogger(__name__)

VERSION = 1
"""That of model files."""
_MODEL_FILE = "model.json"
_FILES_PREFIX = "files-"
_LINKED_KEYS = ("model", "adapter")
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*){0,2}(:\w[\w.-]*)?", re.ASCII)
_LONGEST_NAME = 200


def check_name(name: str) -> None:
    if not _is_valid(name):
        raise LibraryError(
            f"{name[:_LONGEST_NAME]!r} cannot be a model's name. Use up to {_LONGEST_NAME} "
            "letters, digits, dots, dashes and underscores, as in helper or team/helper:v2."
        )


def _is_valid(name: str) -> bool:
    is_file_name = name.lower().endswith((".gguf", ".yaml", ".yml", ".json"))
    return len(name) <= _LONGEST_NAME and bool(_NAME.fullmatch(name)) and not is_file_name


def folder_of(name: str) -> Path:
    return _root() / quote(plain_name(name), safe="")


def uploads_folder() -> Path:
    """Holds the files that wait to become a model. It lies where they can be linked into one."""
    return _root() / ".uploads"


def _root() -> Path:
    return data_home() / "library"


def find_created(name: str) -> LocalModel | None:
    is_there = _is_valid(name) and os.path.isfile(folder_of(name) / _MODEL_FILE)
    return _read(folder_of(name)) if is_there else None


def list_created() -> Iterator[LocalModel]:
    for file in sorted(_root().glob(f"*/{_MODEL_FILE}")):
        try:
            yield _read(file.parent)
        except ModelLoadError as error:
            logger.warning("A model is left out of the library: %s", error)


def _read(folder: Path) -> LocalModel:
    file = folder / _MODEL_FILE
    content = read_json(file)
    match content:
        case {"version": int(version)} if version > VERSION:
            raise ModelLoadError(
                f"{file} has version {version}, and this tokenmill reads {VERSION}. Upgrade it."
            )
        case {"version": 1, "models": [{"name": str(name), "model": str()} as entry]}:
            settings = {key: value for key, value in entry.items() if key != "name"}
        case _:
            raise ModelLoadError(f"{file} must hold one entry, with a name and a model.")
    for key in _LINKED_KEYS:
        if str(settings.get(key)).startswith("./"):
            settings[key] = str(folder / settings[key])
    source = settings.pop("model")
    path = _path_of(source)
    return LocalModel(
        name, "created", path, source, size_of(path), file.stat().st_mtime, settings=settings
    )


def _path_of(source: str) -> Path:
    """A path that does not exist, if the files are gone."""
    on_hub = parse_hub_name(source)
    cached = on_hub and hub.find_cached(on_hub.repository, on_hub.revision, on_hub.tag)
    return cached or Path(source)


def store(name: str, entry: Mapping[str, Any], paths: Mapping[str, Path], move: bool) -> LocalModel:
    """Writes or replaces a model. `paths` has the files of the entry's `model` and `adapter`.

    Where they cannot be linked, as on another disk, the entry's own value leads to them.
    """
    check_name(name)
    folder, entry = folder_of(name), {"name": name, **entry}
    with _changing():
        folder.mkdir(0o700, exist_ok=True)  # A system prompt may be private.
        try:
            for key, path in paths.items():
                if kept := _keep(path, folder, move and key == "model"):
                    entry[key] = f"./{kept.relative_to(folder).as_posix()}"
            with write_atomically(folder / _MODEL_FILE) as file:
                file.write(json.dumps({"version": VERSION, "models": [entry]}, indent=2).encode())
                file.flush()
                os.fsync(file.fileno())
        finally:
            _remove_unused_files(folder)
            if not any(folder.iterdir()):
                folder.rmdir()
    return _read(folder)


def _keep(path: Path, folder: Path, move: bool) -> Path | None:
    target = Path(tempfile.mkdtemp(prefix=_FILES_PREFIX, dir=folder))
    if move:
        return Path(shutil.move(path, target / "model.gguf"))
    origin = path if path.is_dir() else path.parent

    def link(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.link((origin / name).resolve(), target / name)

    try:
        if path.is_dir():
            return selection.gather(str(path), selection.list_files(path), None, target, link)
        for part in part_names(path.name):
            link(part)
    except OSError:
        return None
    return target / path.name


def _remove_unused_files(folder: Path) -> None:
    for files in folder.glob(f"{_FILES_PREFIX}*"):
        if not users_of(files):
            shutil.rmtree(files)


def users_of(path: Path) -> list[str]:
    """The created models that need the files at or under `path`."""

    def needs(model: LocalModel) -> bool:
        adapter = _path_of(str(model.settings.get("adapter")))
        return model.path.is_relative_to(path) or adapter.is_relative_to(path)

    return [model.name for model in list_created() if needs(model)]


def remove(name: str) -> None:
    with _changing():
        (folder_of(name) / _MODEL_FILE).unlink()
        shutil.rmtree(folder_of(name))


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    from filelock import FileLock

    _root().mkdir(parents=True, exist_ok=True)
    with FileLock(_root() / ".lock"):
        yield
