"""Models on the Hugging Face hub or a mirror of it, kept in huggingface_hub's cache."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError, ModelNotFoundError
from tokenmill.loaders.files import require_inside
from tokenmill.loaders.gguf.parts import gguf_models
from tokenmill.loaders.sources import selection
from tokenmill.loaders.sources.downloads import download_lock
from tokenmill.loaders.sources.hub_files import download_file, unfinished_downloads
from tokenmill.loaders.sources.outline import copy_outline
from tokenmill.loaders.sources.policy import Policy, download_policy, refuse_under
from tokenmill.system.storage import home, write_atomically

logger = logging.getLogger(__name__)

_CONFIG = "config.json"
_RECORD_VERSION = 1
# An outline reads many small pieces of a file.
_READ_AHEAD_BYTES = 4096
_PEEK_SECONDS = 60


class HubRecord:
    """The hub's listing of each commit, and the revisions that have led to it.

    huggingface_hub's own cache does not tell a partial download from a whole one.
    """

    def __init__(self, snapshots: Path) -> None:
        name = hashlib.sha256(bytes(snapshots)).hexdigest()[:32]
        self._path = home() / "listings" / f"v{_RECORD_VERSION}-{name}.json"
        self._snapshots = snapshots
        self._files: dict[str, list[str]] = {}
        self._history: list[tuple[str, str]] = []
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            files, history = json.loads(self._path.read_bytes())
            self._files = {commit: list(map(str, names)) for commit, names in files.items()}
            self._history = [(str(revision), str(commit)) for revision, commit in history]

    def files_of(self, commit: str) -> list[str] | None:
        return self._files.get(commit)

    def snapshots_of(self, revision: str | None) -> list[Path]:
        """The snapshots that a revision has pointed to, the latest first."""
        wanted = revision or "main"
        return [
            self._snapshots / commit for own, commit in reversed(self._history) if own == wanted
        ]

    def add(self, revision: str | None, commit: str, files: list[str]) -> None:
        entry = (revision or "main", commit)
        self._files[commit] = files
        self._history = [*(other for other in self._history if other != entry), entry]
        # Without the record, a later start only asks the hub again.
        with contextlib.suppress(OSError), write_atomically(self._path) as file:
            file.write(json.dumps([self._files, self._history]).encode())


def locate_on_hub(
    repository: str,
    revision: str | None,
    tag: str | None,
    outline_in: Path | None = None,
    check: selection.ArchitectureCheck | None = None,
    update: bool = False,
) -> Path:
    """With `update`, the hub is asked even if the model is cached, where that is allowed."""
    from huggingface_hub import constants

    cached = None if download_policy() is Policy.REDO else find_cached(repository, revision, tag)
    if cached is None:
        return _download(repository, revision, tag, outline_in, check)
    if update and download_policy() is Policy.ON and not constants.HF_HUB_OFFLINE:
        try:
            return _download(repository, revision, tag, None, check)
        except ModelLoadError as error:
            logger.warning("The cached copy stays in use, and may not be the newest. %s", error)
    if missing := _possibly_missing(repository, cached, tag):
        try:
            return _download(repository, snapshot_of(cached).name, tag)
        except ModelLoadError as error:
            raise ModelLoadError(
                f"The cached copy of {repository} has no {missing}, so it may answer wrongly, and "
                f"the Hub cannot be asked for the rest. To run it as it is, give its path, "
                f"{cached}. The cause: {error}"
            ) from error
    return cached


def whole_model_in(snapshot: Path, tag: str | None) -> Path | None:
    def require(name: str) -> None:
        (snapshot / name).stat()

    try:
        names = HubRecord(snapshot.parent).files_of(snapshot.name) or selection.list_files(snapshot)
        return selection.gather("", names, tag, snapshot, require, with_projector=False)
    except (OSError, ModelLoadError):
        return None


def _possibly_missing(repository: str, model: Path, tag: str | None) -> str:
    """Names the usual files that the cache lacks and the repository may have, or is empty."""
    snapshot = snapshot_of(model)
    if HubRecord(snapshot.parent).files_of(snapshot.name) is not None:
        return ""
    if model.is_dir():
        return " or ".join(_never_asked_for(repository, model))
    return "safetensors" if tag is None and (snapshot / _CONFIG).exists() else ""


def snapshot_of(model: Path) -> Path:
    return next(folder for folder in (model, *model.parents) if folder.parent.name == "snapshots")


def repository_at(path: Path) -> str:
    """The org/name of a path in the cache."""
    folder = next(one for one in (path, *path.parents) if one.name.startswith("models--"))
    return folder.name.removeprefix("models--").replace("--", "/", 1)


def repository_lock(repository: str) -> contextlib.AbstractContextManager[None]:
    return download_lock(f"hub {repository}", repository)


def _never_asked_for(repository: str, model: Path) -> list[str]:
    """The usual files that nobody has asked the hub for: other programs cache only their own."""
    from huggingface_hub import try_to_load_from_cache

    unknown = [
        name
        for name in selection.usual_files(model)
        if try_to_load_from_cache(repository, name, revision=model.name) is None
    ]
    listed = _listed_by_hub_client(repository, model.name) if unknown else None
    return [name for name in unknown if listed is None or name in listed]


def _listed_by_hub_client(repository: str, commit: str) -> list[str] | None:
    """The listing that `snapshot_download` and `hf download` leave, in later versions."""
    try:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
    except ImportError:
        return None
    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return None


def _note_absent_files(snapshot: Path, names: list[str]) -> None:
    """Mark them as the hub's client does, so that its cache is whole without our record."""
    markers = snapshot.parents[1] / ".no_exist" / snapshot.name
    with contextlib.suppress(OSError):
        for name in set(selection.usual_files(snapshot)) - set(names):
            markers.mkdir(parents=True, exist_ok=True)
            (markers / name).touch()


def find_cached(
    repository: str, revision: str | None, tag: str | None, root: Path | None = None
) -> Path | None:
    """`root` is another cache of the same layout."""
    cache, commit = _cache_folder(repository, root), revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = _reference(cache, revision).read_text("utf-8").strip() or commit
    latest = cache / "snapshots" / commit
    # Fetching one file of a branch that has moved must not hide those fetched before.
    snapshots = [latest, *HubRecord(latest.parent).snapshots_of(revision)]
    return next(filter(None, (whole_model_in(snapshot, tag) for snapshot in snapshots)), None)


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def _cache_folder(repository: str, root: Path | None = None) -> Path:
    """The repository's folder in the cache. Asking the hub's client costs a fifth of a start."""
    return (root or cache_root()) / f"models--{repository.replace('/', '--')}"


def _reference(cache: Path, revision: str | None) -> Path:
    """The file that holds the commit of a branch or tag."""
    return cache / "refs" / require_inside(revision or "main", repository_at(cache))


def _download(
    repository: str,
    revision: str | None,
    tag: str | None,
    outline_in: Path | None = None,
    check: selection.ArchitectureCheck | None = None,
) -> Path:
    refuse_under(Policy.READONLY, repository)
    with _explained(repository):
        if outline_in is not None:
            return _outline(repository, revision, tag, outline_in)
        for abandoned in unfinished_downloads(cache_root(), resumable_too=False):
            abandoned.unlink(missing_ok=True)
        with repository_lock(repository):
            return _fetch(repository, revision, tag, check)


def file_sizes(repository: str, revision: str | None) -> dict[str, int]:
    """The bytes of each file that the repository has on the hub."""
    from huggingface_hub import list_repo_tree

    refuse_under(Policy.READONLY, repository)
    with _explained(repository):
        listed = list_repo_tree(repository, revision=revision, recursive=True)
        return {one.path: one.size for one in listed if hasattr(one, "size")}


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:  # The HTTP library's errors share no base with the hub's own.
        is_unknown = type(error) is errors.RepositoryNotFoundError
        raise (ModelNotFoundError if is_unknown else ModelLoadError)(
            f"{repository} is not a folder, and cannot be downloaded: {_explain(error)}"
        ) from error


def _fetch(
    repository: str,
    revision: str | None,
    tag: str | None,
    check: selection.ArchitectureCheck | None,
) -> Path:
    from huggingface_hub import list_repo_files

    commit, again = _served_commit(repository, revision), download_policy() is Policy.REDO
    folder = _cache_folder(repository) / "snapshots" / commit

    def fetch(name: str) -> None:
        download_file(repository, name, commit, _cache_folder(repository), again)

    names = list_repo_files(repository, revision=commit)
    HubRecord(folder.parent).add(revision, commit, names)
    peek = partial(_start_of, repository, commit)
    model = selection.gather(repository, names, tag, folder, fetch, check, peek)
    _note_absent_files(folder, names)
    return model


def _start_of(repository: str, commit: str, name: str) -> bytes:
    """Empty after any failure. The download then tries again, and explains what is wrong."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url, size = hf_hub_url(repository, name, revision=commit), selection.GGUF_PEEK_BYTES
    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    # It streams, since a mirror may answer a range with the whole file.
    request = get_session().stream("GET", url, headers=headers, timeout=_PEEK_SECONDS)
    with contextlib.suppress(Exception), request as answer:
        return bytes(next(answer.raise_for_status().iter_bytes(size)))
    return b""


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
    from huggingface_hub import errors

    try:
        return download_file(repository, _CONFIG, revision, _cache_folder(repository)).parent.name
    except errors.RemoteEntryNotFoundError:
        commit = _commit_of_any_file(repository, revision)
    if commit != revision:
        reference = _reference(_cache_folder(repository), revision)
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit, "utf-8")
    return commit


def _commit_of_any_file(repository: str, revision: str | None) -> str:
    """The commit of a repository without config.json, as of GGUF files. It downloads nothing."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, list_repo_files

    names = list_repo_files(repository, revision=revision)
    for name in dict.fromkeys([*gguf_models(names), *names]):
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
        return "it is gated. Accept its terms on the Hub, then set HF_TOKEN or run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the Hub has no such model. Check the name; if it is private, set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision."
    reason = " ".join(str(error.__cause__ or error).split())
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"a file that the model needs is missing there ({reason})"
    return f"{reason} (from {constants.ENDPOINT}; HF_ENDPOINT chooses a mirror)"
