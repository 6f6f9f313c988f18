"""Turns a model's name into a local folder, downloading what is missing."""

import contextlib
import logging
import os
import re
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import read_json
from tokenmill.loaders.safetensors_files import INDEX_FILE, WHOLE_FILE, weight_files

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")
_HUB_PREFIX = "hf://"
_ESSENTIAL_FILES = ("config.json", "tokenizer.json")
# A model may lack these, but one that has them answers differently without them.
_USUAL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_SMALL_FILES = [
    *_ESSENTIAL_FILES,
    *_USUAL_FILES,
    "special_tokens_map.json",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    INDEX_FILE,
]


def locate(model: str) -> Path:
    """`model` is a folder, `org/name[@revision]` or the same after `HF://`."""
    name = model
    if model.lower().startswith(_HUB_PREFIX):
        name = model[len(_HUB_PREFIX) :]
    elif model and os.path.isdir(folder := os.path.expanduser(model)):
        return Path(folder).absolute()
    elif os.path.isfile(model):
        raise ModelLoadError(f"{model} is a file. Give the folder that holds config.json.")

    match = _HUB_NAME.fullmatch(name)
    if match is None:
        raise ModelLoadError(
            f"{model!r} is neither a folder nor a hub name of the form org/name[@revision]."
        )
    repository, revision = match["repository"], match["revision"]
    cached = _cached(repository, revision)
    if cached is None:
        return _download(repository, revision)
    if unknown := _never_asked_for(repository, cached):
        try:
            return _download(repository, cached.name)
        except ModelLoadError:
            logger.warning(
                "The cached copy of %s has no %s, and the hub cannot be asked whether it should.",
                repository,
                " or ".join(unknown),
            )
    return cached


def _never_asked_for(repository: str, folder: Path) -> list[str]:
    """Another program may have cached only the files that it needed."""
    from huggingface_hub import try_to_load_from_cache

    names = set(_USUAL_FILES)
    if read_json(folder / "tokenizer_config.json", optional=True).get("chat_template"):
        names.remove("chat_template.jinja")
    return [
        name
        for name in sorted(names)
        if try_to_load_from_cache(repository, name, revision=folder.name) is None
    ]


def _cached(repository: str, revision: str | None) -> Path | None:
    # Imported here, since a model in a folder should not pay for it.
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(
            repository, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=True
        )
    except (OSError, ValueError):
        return None
    folder = Path(found)
    needed = [folder / name for name in _ESSENTIAL_FILES] + weight_files(folder)
    return folder if all(path.exists() for path in needed) else None


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # Weights come last, so that having them all means that the download was completed.
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=_SMALL_FILES))
        for name in _ESSENTIAL_FILES:
            if not (folder / name).exists():
                hf_hub_download(repository, name, revision=folder.name)
        for name in _never_asked_for(repository, folder):
            # The cache then records that the file does not exist.
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(repository, name, revision=folder.name)
        for path in weight_files(folder):
            # A snapshot's folder is named after its commit, which pins a branch that moves.
            hf_hub_download(repository, path.relative_to(folder).as_posix(), revision=folder.name)
    except ModelLoadError:
        raise
    except Exception as error:  # The HTTP library's errors share no base with the hub's own.
        raise ModelLoadError(
            f"{repository} is not a folder, and cannot be downloaded: {_explain(error)}"
        ) from error
    return folder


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
        return f"it needs {', '.join(_ESSENTIAL_FILES)} and {WHOLE_FILE} or its shards ({reason})"
    return f"{reason} (from {constants.ENDPOINT}; HF_ENDPOINT chooses a mirror)"
