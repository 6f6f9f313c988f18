"""Models on ModelScope, downloaded by modelscope_hub and kept in its cache.

That cache has one folder for a branch, not for a commit, so a download may replace files in
place. Our own record of each folder says which of its models are whole.
"""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.loaders.files import require_inside
from tokenmill.loaders.sources import selection
from tokenmill.loaders.sources.downloads import download_lock
from tokenmill.loaders.sources.policy import Policy, download_policy, refuse_under
from tokenmill.system import hardware, variables
from tokenmill.system.storage import home, write_atomically

if TYPE_CHECKING:
    from modelscope_hub import FileInfo, HubApi

logger = logging.getLogger(__name__)

PREFIX = "modelscope://"
NAME_PREFIX = re.compile(
    r"modelscope://|(https://)?(?P<site>(www\.)?modelscope\.(cn|ai))/models/", re.IGNORECASE
)
_DEFAULT_BRANCH = "master"
_RECORD_VERSION = 1


@dataclass(frozen=True)
class Repository:
    name: str
    """org/name"""
    revision: str | None = None
    site: str | None = None
    """The host of the URL that named it."""

    @property
    def folder(self) -> Path:
        """The folder in ModelScope's cache, worked out here so that a start needs no library."""
        revision = require_inside(self.revision or _DEFAULT_BRANCH, self.name)
        if revision == _DEFAULT_BRANCH:
            for root in _flat_roots():
                if (flat := root / self.name.replace(".", "___")).is_dir():
                    return flat
        return _cache() / "models" / self.name.replace("/", "--") / "snapshots" / revision


class _Record:
    """For each model in a folder, the repository's files when it was last downloaded.

    A model is "." or a GGUF file's name. Its list is empty while its download is unfinished.
    """

    def __init__(self, folder: Path) -> None:
        name = hashlib.sha256(bytes(folder)).hexdigest()[:32]
        self._path = home() / "listings" / f"modelscope-v{_RECORD_VERSION}-{name}.json"
        self.listings: dict[str, list[str]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(self._path.read_bytes())
            self.listings = {model: list(map(str, names)) for model, names in stored.items()}

    def set(self, model: str, names: list[str]) -> None:
        self.listings[model] = names
        # Without the record, a later start only asks ModelScope again.
        with contextlib.suppress(OSError), write_atomically(self._path) as file:
            file.write(json.dumps(self.listings).encode())


def is_default_hub() -> bool:
    """Whether a bare org/name means ModelScope."""
    variable = variables.USE_MODELSCOPE
    value = variable.read().strip().lower()
    if value not in ("", "true", "1", "false", "0"):
        raise ConfigError(f"{variable.name_in_use} must be true or false, not {value!r}.")
    return value in ("true", "1")


def locate_on_modelscope(
    repository: Repository, tag: str | None, check: selection.ArchitectureCheck | None = None
) -> Path:
    folder = repository.folder
    cached = None if download_policy() is Policy.REDO else whole_model_in(folder, tag)
    if cached is not None and cached.relative_to(folder).as_posix() in _Record(folder).listings:
        return cached
    try:
        return _download(repository, tag, check)
    except ModelLoadError as error:
        if cached is None or whole_model_in(folder, tag) is None:
            raise
        if missing := _possibly_missing(folder, cached, tag):
            raise ModelLoadError(
                f"The cached copy of {repository.name} has no {missing}, so it may answer wrongly. "
                f"To run it as it is, give its path, {cached}. The cause: {error}"
            ) from error
        logger.warning(
            "Another program has cached %s, and it is used without a check that it is whole. %s",
            repository.name,
            error,
        )
        return cached


def _possibly_missing(folder: Path, model: Path, tag: str | None) -> str:
    """Names the usual files that another program's download lacks, or is empty."""
    if model.is_dir():
        lacking = (name for name in selection.usual_files(model) if not (model / name).exists())
        return " or ".join(lacking)
    return "safetensors" if tag is None and (folder / "config.json").exists() else ""


def whole_model_in(folder: Path, tag: str | None) -> Path | None:
    def require(name: str) -> None:
        (folder / name).stat()

    listings = _Record(folder).listings
    for names in [*filter(None, listings.values())] or [selection.list_files(folder)]:
        with contextlib.suppress(OSError, ModelLoadError):
            model = selection.gather("", names, tag, folder, require, with_projector=False)
            if listings.get(model.relative_to(folder).as_posix()) != []:
                return model
    return None


def list_cache() -> Iterator[tuple[str, Path]]:
    """Each cached folder, with the name that leads to it."""
    for folder in (_cache() / "models").glob("*--*/snapshots/*"):
        revision = "" if folder.name == _DEFAULT_BRANCH else f"@{folder.name}"
        yield PREFIX + folder.parents[1].name.replace("--", "/", 1) + revision, folder
    for root in _flat_roots():
        for folder in root.glob("*/*"):
            if "--" not in folder.parent.name and folder.is_dir() and not folder.is_symlink():
                yield PREFIX + folder.relative_to(root).as_posix().replace("___", "."), folder


def _cache() -> Path:
    return Path(variables.MODELSCOPE_CACHE.read() or "~/.cache/modelscope").expanduser().resolve()


def _flat_roots() -> tuple[Path, Path]:
    """Up to modelscope 1.37, a repository had one folder under these. The library keeps to it."""
    return _cache() / "models", _cache() / "hub" / "models"


def _download(
    repository: Repository, tag: str | None, check: selection.ArchitectureCheck | None
) -> Path:
    from huggingface_hub import constants

    refuse_under(Policy.READONLY, repository.name)
    if constants.HF_HUB_OFFLINE:
        raise _failure(
            repository,
            "it is not wholly in the cache, and offline mode is on. Unset HF_HUB_OFFLINE.",
        )
    try:
        from modelscope_hub import HubApi, HubConfig
    except ImportError:
        raise ModelLoadError(
            f"{repository.name} is on ModelScope, which needs another package. "
            f"Run `{hardware.install_command('modelscope')}`."
        ) from None
    config = HubConfig(endpoint=variables.MODELSCOPE_ENDPOINT.read() or repository.site)
    try:
        with download_lock(f"modelscope {repository.name}", repository.name):
            return _fetch(HubApi(config), repository, tag, check)
    except ModelLoadError:
        raise
    except Exception as error:  # The library lets some errors of requests and the system through.
        raise _failure(repository, _explain(error, str(config.endpoint))) from error


def _fetch(
    api: "HubApi",
    repository: Repository,
    tag: str | None,
    check: selection.ArchitectureCheck | None,
) -> Path:
    folder, files = repository.folder, _list_files(api, repository)
    names, record = list(files), _Record(folder)
    is_gguf = selection.is_gguf(names, tag)
    model = selection.choose_gguf(repository.name, names, tag) if is_gguf else "."

    def fetch(name: str) -> None:
        if name not in files:
            raise _failure(repository, f"a file that the model needs is missing there ({name})")
        # With the checksum, the library keeps a file that is current and replaces any other.
        api.download_file(
            repository.name,
            "model",
            name,
            revision=repository.revision,
            local_dir=folder,
            force=download_policy() is Policy.REDO,
            expected_sha256=files[name].sha256,
            file_size=files[name].size,
        )

    withdrawn = set() if is_gguf else set(record.listings.get(model, ())) - set(names)
    record.set(model, [])
    # The loaders would still read a withdrawn file, such as an old chat template.
    for name in withdrawn:
        if not name.lower().endswith(".gguf"):
            (folder / require_inside(name, repository.name)).unlink(missing_ok=True)
    path = selection.gather(repository.name, names, tag, folder, fetch, check)
    record.set(model, names)
    return path


def _list_files(api: "HubApi", repository: Repository) -> dict[str, "FileInfo"]:
    from modelscope_hub import NotExistError

    try:
        listed = api.list_repo_files(repository.name, "model", revision=repository.revision)
    except NotExistError:
        raise _failure(
            repository,
            f"ModelScope has no such model{' or revision' * bool(repository.revision)}. "
            "Check the name; if it is private, set MODELSCOPE_API_TOKEN.",
        ) from None
    if not listed:
        raise _failure(repository, "it has no such revision.")
    return {file.path: file for file in listed if not file.is_dir}


def _explain(error: Exception, endpoint: str) -> str:
    from modelscope_hub import AuthenticationError, HubError, NotExistError, PermissionDeniedError

    if isinstance(error, AuthenticationError | PermissionDeniedError):
        return "access is denied. Ask for it on ModelScope, then set MODELSCOPE_API_TOKEN."
    reason = " ".join(str(error.message if isinstance(error, HubError) else error).split())
    if isinstance(error, NotExistError):
        return f"a file that the model needs is missing there ({reason})"
    return f"{reason} (from {endpoint}; MODELSCOPE_ENDPOINT chooses a mirror)"


def _failure(repository: Repository, reason: str) -> ModelLoadError:
    return ModelLoadError(f"{repository.name} cannot be downloaded from ModelScope: {reason}")
