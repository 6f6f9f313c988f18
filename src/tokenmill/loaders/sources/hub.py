"""Models on the Hugging Face hub or a mirror of it, kept in huggingface_hub's cache."""

import contextlib
import re
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import require_inside
from tokenmill.loaders.sources import selection
from tokenmill.loaders.sources.downloads import download_lock
from tokenmill.loaders.sources.hub_record import HubRecord
from tokenmill.loaders.sources.outline import copy_outline
from tokenmill.loaders.sources.policy import Policy, download_policy, refuse_under

_CONFIG = "config.json"
# An outline reads many small pieces of a file.
_READ_AHEAD_BYTES = 4096


def locate_on_hub(
    repository: str, revision: str | None, tag: str | None, outline_in: Path | None = None
) -> Path:
    cached = None if download_policy() is Policy.REDO else _cached(repository, revision, tag)
    if cached is None:
        return _download(repository, revision, tag, outline_in)
    if doubt := _doubt(repository, cached, tag):
        try:
            return _download(repository, _snapshot_of(cached).name, tag)
        except ModelLoadError as error:
            raise ModelLoadError(
                f"The cached copy of {repository} has no {doubt}, so it may answer wrongly, and "
                f"the hub cannot be asked for the rest. To run it as it is, give its path, "
                f"{cached}. The cause: {error}"
            ) from error
    return cached


def whole_model_in(snapshot: Path, tag: str | None) -> Path | None:
    def require(name: str) -> None:
        (snapshot / name).stat()

    try:
        names = HubRecord(snapshot.parent).files_of(snapshot.name) or selection.list_files(snapshot)
        return selection.gather("", names, tag, snapshot, require)
    except (OSError, ModelLoadError):
        return None


def _doubt(repository: str, model: Path, tag: str | None) -> str:
    """What the cache lacks, where it is not known whether the repository does too."""
    snapshot = _snapshot_of(model)
    if HubRecord(snapshot.parent).files_of(snapshot.name) is not None:
        return ""
    if model.is_dir():
        return " or ".join(_never_asked_for(repository, model))
    return "safetensors" if tag is None and (snapshot / _CONFIG).exists() else ""


def _snapshot_of(model: Path) -> Path:
    return next(folder for folder in (model, *model.parents) if folder.parent.name == "snapshots")


def _never_asked_for(repository: str, model: Path) -> list[str]:
    """Another program may have cached only the files that it needed."""
    from huggingface_hub import try_to_load_from_cache

    return [
        name
        for name in selection.usual_files(model)
        if try_to_load_from_cache(repository, name, revision=model.name) is None
    ]


def _cached(repository: str, revision: str | None, tag: str | None) -> Path | None:
    commit = revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = _reference(repository, revision).read_text().strip() or commit
    latest = _cache_folder(repository) / "snapshots" / commit
    # Fetching one file of a branch that has moved must not hide those fetched before.
    snapshots = [latest, *HubRecord(latest.parent).snapshots_of(revision)]
    return next(filter(None, (whole_model_in(snapshot, tag) for snapshot in snapshots)), None)


def _cache_folder(repository: str) -> Path:
    """In the cache's documented layout. Importing the hub's client costs a fifth of a start."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / f"models--{repository.replace('/', '--')}"


def _reference(repository: str, revision: str | None) -> Path:
    """The file that holds the commit of a branch or tag."""
    return _cache_folder(repository) / "refs" / require_inside(revision or "main", repository)


def _download(
    repository: str, revision: str | None, tag: str | None, outline_in: Path | None = None
) -> Path:
    refuse_under(Policy.READONLY, repository)
    try:
        if outline_in is not None:
            return _outline(repository, revision, tag, outline_in)
        with download_lock(f"hub {repository}", repository):
            return _fetch(repository, revision, tag)
    except ModelLoadError:
        raise
    except Exception as error:  # The HTTP library's errors share no base with the hub's own.
        raise ModelLoadError(
            f"{repository} is not a folder, and cannot be downloaded: {_explain(error)}"
        ) from error


def _fetch(repository: str, revision: str | None, tag: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    commit, again = _served_commit(repository, revision), download_policy() is Policy.REDO
    folder = _cache_folder(repository) / "snapshots" / commit

    def fetch(name: str) -> None:
        hf_hub_download(repository, name, revision=commit, force_download=again)

    names = list_repo_files(repository, revision=commit)
    HubRecord(folder.parent).add(revision, commit, names)
    return selection.gather(repository, names, tag, folder, fetch)


def _outline(repository: str, revision: str | None, tag: str | None, folder: Path) -> Path:
    from huggingface_hub import HfFileSystem, list_repo_files

    commit = _served_commit(repository, revision)
    system = HfFileSystem(block_size=_READ_AHEAD_BYTES)

    def fetch(name: str) -> None:
        copy_outline(system, f"{repository}@{commit}/{name}", folder / name)

    names = list_repo_files(repository, revision=commit)
    return selection.gather(repository, names, tag, folder, fetch)


def _served_commit(repository: str, revision: str | None) -> str:
    """The commit that a file's own answer names, which is then recorded in the cache.

    A mirror's listing of a branch can be ahead of its files, so the listing is not asked for it.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, _CONFIG, revision=revision)).parent.name
    except errors.RemoteEntryNotFoundError:
        commit = _commit_of_any_file(repository, revision)
    if commit != revision:
        reference = _reference(repository, revision)
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)
    return commit


def _commit_of_any_file(repository: str, revision: str | None) -> str:
    """For a repository without config.json, such as one of GGUF files. Nothing is downloaded."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, list_repo_files

    names = list_repo_files(repository, revision=revision)
    for name in dict.fromkeys([*selection.gguf_models(names), *names]):
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            answer = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
            if not re.fullmatch("[0-9a-f]{40}", answer.commit_hash or ""):
                raise ValueError(f"the answer for {name} names no commit")
            return str(answer.commit_hash)
    raise FileNotFoundError("none of its files is there")


def _explain(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        return "it is not wholly in the cache, and offline mode is on. Unset HF_HUB_OFFLINE."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on the hub, then set HF_TOKEN or run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such model. Check the name; if it is private, set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision."
    reason = " ".join(str(error.__cause__ or error).split())
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"a file that the model needs is missing there ({reason})"
    return f"{reason} (from {constants.ENDPOINT}; HF_ENDPOINT chooses a mirror)"
