"""Deletes a model's files, if tokenmill has downloaded or made them."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from tokenmill.contracts.errors import LibraryError
from tokenmill.loaders.gguf.parts import gguf_models
from tokenmill.loaders.sources import created, downloads, hub, hub_files, modelscope, selection
from tokenmill.loaders.sources.local_model import LocalModel, files_of
from tokenmill.loaders.sources.projectors import projector_beside


def remove_files(model: LocalModel) -> int:
    """Returns the bytes that are freed. Nothing changes if it raises LibraryError."""
    own = created.folder_of(model.name) if model.store == "created" else model.path
    if users := [name for name in created.users_of(own) if name != model.name]:
        raise LibraryError(
            f"{', '.join(users)} needs the files of {model.name}. Remove that first."
        )
    if model.store == "created":
        freed = _unshared_bytes(files_of(own))
        created.remove(model.name)
        return freed
    if model.store == "URL":
        return _remove_download(model)
    if model.store == "hub":
        return _remove_from_hub_cache(model)
    raise _not_ours(model)


def _not_ours(model: LocalModel) -> LibraryError:
    owner, remedy = f"belongs to {model.store}", f"Its files are at {model.path}."
    if model.store == "Ollama":
        remedy = f"`ollama rm {model.name}` removes it, while Ollama's own server runs."
    elif model.store == "hub":
        owner = "is not recorded as a download of tokenmill's"
        remedy = f"`hf cache rm model/{hub.repository_at(model.path)}` removes its repository."
    elif model.name.startswith(modelscope.PREFIX):
        owner = "lies in the cache of ModelScope's library"
    return LibraryError(f"{model.name} {owner}, so it is not deleted. {remedy}")


def _unshared_bytes(files: Iterable[Path]) -> int:
    """A file with another hard link takes its space until that is gone too."""
    statuses = (file.lstat() for file in files)
    return sum(status.st_size for status in statuses if status.st_nlink == 1)


def _remove_download(model: LocalModel) -> int:
    folder = next(one.folder for one in downloads.list_downloads() if one.model == model.path)
    with downloads.download_lock(folder.name, model.name):
        freed = _unshared_bytes(files_of(folder))
        shutil.rmtree(folder)
    return freed


def _remove_from_hub_cache(model: LocalModel) -> int:
    snapshot, repository = hub.snapshot_of(model.path), hub.repository_at(model.path)
    cache = snapshot.parents[1]
    with hub.repository_lock(repository):
        files = files_of(model.path)
        if model.path.is_dir():  # The snapshot's GGUF files are models of their own.
            files = [file for file in files if file.suffix.lower() != ".gguf"]
        ours = [file for file in files if _is_ours(file, cache)]
        if not any(map(_is_weights, ours)):
            raise _not_ours(model)
        projector = None if model.path.is_dir() else projector_beside(model.path)
        freed = _unlink(ours, cache)
        if (
            projector is not None
            and _is_ours(projector, cache)
            and not _has_model(projector, snapshot)
        ):
            freed += _unlink([projector], cache)
        rest = files_of(cache / "snapshots")
        if all(_is_ours(file, cache) for file in rest) and not any(map(_is_weights, rest)):
            freed += _unlink(rest, cache)
            has_others = any(cache.glob("blobs/*")) or any(cache.glob(".tokenmill/*.partial"))
            if not has_others:
                shutil.rmtree(cache)
    return freed


def _has_model(projector: Path, snapshot: Path) -> bool:
    models = gguf_models(selection.list_files(snapshot))
    return any(projector_beside(snapshot / model) == projector for model in models)


def _is_ours(file: Path, cache: Path) -> bool:
    blob = hub_files.blob_of(file, cache)
    return blob is not None and hub_files.is_ours(blob)


def _blobs_of(files: Iterable[Path], cache: Path) -> set[Path]:
    return {blob for file in files if (blob := hub_files.blob_of(file, cache))}


def _is_weights(file: Path) -> bool:
    return file.suffix.lower() in hub_files.WEIGHT_SUFFIXES


def _unlink(files: list[Path], cache: Path) -> int:
    """Removes a snapshot's files, and those of their blobs that no other snapshot has."""
    blobs = _blobs_of(files, cache)
    for file in files:
        file.unlink()
    blobs -= _blobs_of(cache.glob("snapshots/**/*"), cache)
    freed = _unshared_bytes(blobs)
    for blob in blobs:
        hub_files.remove_blob(blob)
    return freed
