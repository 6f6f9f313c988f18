"""The models that `create` and `cp` have made, in the user's data directory.

Each has a folder, library/NAME, which holds a model file with one entry. Its weights lie beside
that, as hard links or copies, so they stay when the original is deleted or overwritten.
"""

import contextlib
import filecmp
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tokenmill.config.models import NO_PROJECTOR
from tokenmill.contracts.errors import LibraryError, ModelLoadError
from tokenmill.loaders.files import read_blocks, read_json
from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.sources import hub, selection
from tokenmill.loaders.sources.hub_name import parse_hub_name
from tokenmill.loaders.sources.local_model import LocalModel, plain_name, size_of
from tokenmill.loaders.sources.projectors import projector_beside
from tokenmill.system.files import stays_inside
from tokenmill.system.progress import progress_bar
from tokenmill.system.storage import data_home, write_atomically

logger = logging.getLogger(__name__)

VERSION = 1
"""That of model files."""
_MODEL_FILE = "model.json"
_FILES_PREFIX = "files-"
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
    is_plain = len(name) <= _LONGEST_NAME and bool(_NAME.fullmatch(name)) and not is_file_name
    return is_plain and stays_inside(_folder_name(name))


def folder_of(name: str) -> Path:
    return _root() / _folder_name(name)


def _folder_name(name: str) -> str:
    return quote(plain_name(name), safe="")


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
    if folder_of(name) != folder:  # The user has copied or renamed the folder.
        name = unquote(folder.name)
        if folder_of(name) != folder or not _is_valid(name):
            raise ModelLoadError(f"{folder} needs a model's name, in lower case. Rename it.")
    for role, source in sources_of(settings).items():
        if source.startswith("./"):
            _set_source(settings, role, str(folder / source))
    source = settings.pop("model")
    path = _path_of(source)
    return LocalModel(
        name, "created", path, source, size_of(path), file.stat().st_mtime, settings=settings
    )


def sources_of(entry: Mapping[str, Any]) -> dict[str, str]:
    """The name or path of the entry's model, projector, adapter and draft, if it has them."""
    sources = {role: entry.get(role) for role in ("model", "adapter")}
    if entry.get("mmproj") != NO_PROJECTOR:
        sources["mmproj"] = entry.get("mmproj")
    match entry:
        case {"engine": {"additional_models": [draft]}}:
            sources["draft"] = draft
    return {role: source for role, source in sources.items() if isinstance(source, str)}


def _set_source(entry: dict[str, Any], role: str, source: str) -> None:
    if role == "draft":
        entry["engine"] = entry["engine"] | {"additional_models": [source]}
    else:
        entry[role] = source


def _path_of(source: str) -> Path:
    """A path that does not exist, if the files are gone."""
    on_hub = parse_hub_name(source)
    cached = on_hub and hub.find_cached(on_hub.repository, on_hub.revision, on_hub.tag)
    return cached or Path(source)


def store(
    name: str, entry: Mapping[str, Any], paths: Mapping[str, Path], downloads: Collection[Path]
) -> LocalModel:
    """Writes or replaces a model. `paths` has the files of each of the entry's `sources_of`.

    Nothing writes into the files of `downloads` or of the library, so they are linked, or else
    used where they are. Others are copied, since a link would change with the user's next export.
    """
    check_name(name)
    folder, entry = folder_of(name), {"name": name, **entry}
    with _changing():
        folder.mkdir(0o700, exist_ok=True)  # A system prompt may be private.
        try:
            for role, path in paths.items():
                links = path in downloads or path.is_relative_to(_root())
                finds_projector = role == "model" and "mmproj" not in entry
                if kept := _keep(path, folder, links, finds_projector):
                    _set_source(entry, role, f"./{kept.relative_to(folder).as_posix()}")
                elif role != "model":  # The model's own source can download it again.
                    _set_source(entry, role, str(path))
            with write_atomically(folder / _MODEL_FILE) as file:
                file.write(json.dumps({"version": VERSION, "models": [entry]}, indent=2).encode())
                file.flush()
                os.fsync(file.fileno())
        finally:
            _remove_unused_files(folder)
            if not any(folder.iterdir()):
                folder.rmdir()
    return _read(folder)


def _keep(path: Path, folder: Path, links: bool, with_projector: bool) -> Path | None:
    """The model's new path in `folder`. None if it cannot be linked, as on another disk."""
    origin, staging = path if path.is_dir() else path.parent, _staging_folder()
    staging.mkdir(0o700)

    def add(name: str, source: Path | None = None) -> None:
        if not (staging / name).exists():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (os.link if links else _copy)((source or origin / name).resolve(), staging / name)

    try:
        if path.is_dir():
            kept = selection.gather(str(path), selection.list_files(path), None, staging, add)
        else:
            kept = staging / path.name
            for part in part_names(path.name):
                add(part)
            if with_projector and (projector := projector_beside(path)):
                add(projector.name, projector)
        target = staging.rename(folder / f"{_FILES_PREFIX}{uuid.uuid4().hex[:8]}")
        return target / kept.relative_to(staging)
    except OSError as error:
        if links:
            return None
        raise LibraryError(f"{path} cannot be copied into {_root()}: {error.strerror}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _staging_folder() -> Path:
    return _root() / ".partial"


def _copy(file: Path, target: Path) -> None:
    """Models that are made from one file share one copy of it."""
    for earlier in _root().glob(f"*/{_FILES_PREFIX}*/*"):
        with contextlib.suppress(OSError):
            if filecmp.cmp(file, earlier, shallow=False):
                os.link(earlier, target)
                return
    bar = progress_bar(f"Copying {target.name}", file.stat().st_size, "B")
    with bar, target.open("wb") as copy:
        for block in read_blocks(file):
            bar.update(copy.write(block))
        copy.flush()
        os.fsync(copy.fileno())  # The user may delete the original next.


def _remove_unused_files(folder: Path) -> None:
    for files in folder.glob(f"{_FILES_PREFIX}*"):
        if not users_of(files):
            shutil.rmtree(files)


def users_of(path: Path) -> list[str]:
    """The created models that need the files at or under `path`."""

    def needs(model: LocalModel) -> bool:
        others = map(_path_of, sources_of(model.settings).values())
        return any(own.is_relative_to(path) for own in (model.path, *others))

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
        shutil.rmtree(_staging_folder(), ignore_errors=True)  # A killed `create` leaves it.
        yield
