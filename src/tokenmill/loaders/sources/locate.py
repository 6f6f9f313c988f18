"""Turns a model's name into a local folder or GGUF file, downloading what is missing."""

import contextlib
import logging
import os
import re
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError, ModelNotFoundError
from tokenmill.loaders.sources import git, hub, modelscope, names, remote, selection
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loaders.sources.hub_files import WEIGHT_SUFFIXES
from tokenmill.loaders.sources.hub_name import HUB_PREFIX, HubName, parse_hub_name, split_tag
from tokenmill.loaders.sources.local_model import LocalModel, plain_name
from tokenmill.loaders.sources.mlc_cache import find_in_mlc_cache
from tokenmill.loaders.sources.policy import Policy, refuse_under
from tokenmill.system.files import path_of_url

logger = logging.getLogger(__name__)

_GGUF_MAGIC = b"GGUF"
# The tabs of a model's page on ModelScope, which a copied URL may end in.
_MODELSCOPE_TAB = re.compile(r"(?<=/)([^/]+/[^/]+)/(summary|files)/?(?=$|:)")


def locate(
    model: str, outline_in: Path | None = None, check: selection.ArchitectureCheck | None = None
) -> Path:
    """docs/models.md lists the forms of a name.

    With `outline_in`, a model on the hub or at a URL is not downloaded. That folder gets a copy
    without its weights' values, which can be planned but not run. `check` sees a model that
    is to be downloaded, before its weights.
    """
    if local := as_path(model):
        return local
    meaning = resolve_name(model)
    if isinstance(meaning, str):
        return fetch(meaning, outline_in, check)
    return as_path(meaning.source) or fetch(meaning.source, outline_in, check)


def resolve_name(model: str) -> LocalModel | str:
    """As `meaning_of`, and it tells the user which model a part of a name has picked."""
    meaning = names.meaning_of(_without_file_scheme(model))
    if isinstance(meaning, LocalModel):
        refuse_under(Policy.OFF, model)
        own = map(plain_name, (meaning.name, *meaning.aliases))
        if plain_name(model) not in own:
            logger.warning("Using %s for %s.", meaning.name, model)
    return meaning


def model_with_settings(name: str) -> LocalModel | None:
    """The created model or Ollama's that a name means. Loading reports any fault of the name."""
    try:
        meaning = None if as_path(name) else names.meaning_of(name)
    except ModelLoadError:
        return None
    if isinstance(meaning, LocalModel) and meaning.store in ("created", "Ollama"):
        return meaning
    return None


def fetch(
    source: str,
    outline_in: Path | None = None,
    check: selection.ArchitectureCheck | None = None,
    update: bool = False,
) -> Path:
    """A model on a hub, in git or at a URL. With `update`, the hub is asked for a newer commit."""
    name, tag = split_tag(source)
    if os.path.isabs(source):
        raise ModelLoadError(f"The model's files are gone: {source} does not exist.")
    refuse_under(Policy.OFF, without_secrets(source))
    if not git.is_git_url(name) and (prefix := modelscope.NAME_PREFIX.match(name)):
        untabbed = _MODELSCOPE_TAB.sub(r"\1", source) if prefix["site"] else source
        if on_hub := parse_hub_name(untabbed, modelscope.NAME_PREFIX):
            return _from_modelscope(on_hub, prefix["site"], check)
    elif on_hub := parse_hub_name(source):
        if not on_hub.has_prefix and modelscope.is_default_hub():
            return _from_modelscope(on_hub, None, check)
        return _from_hub(on_hub, outline_in, check, update)
    elif git.is_git_url(name):
        return git.clone(name, tag, check)
    elif "://" in name and not HUB_PREFIX.match(name):
        return remote.download(name, tag, outline_in, check)
    raise names.unknown_name(source)


def _from_modelscope(
    name: HubName, site: str | None, check: selection.ArchitectureCheck | None
) -> Path:
    repository = modelscope.Repository(name.repository, name.revision, site)
    return modelscope.locate_on_modelscope(repository, name.tag, check)


def _from_hub(
    name: HubName, outline_in: Path | None, check: selection.ArchitectureCheck | None, update: bool
) -> Path:
    if not (name.revision or name.tag) and (cached := find_in_mlc_cache(name.repository)):
        return cached
    try:
        return hub.locate_on_hub(
            name.repository, name.revision, name.tag, outline_in, check, update
        )
    except ModelNotFoundError as error:
        hint = names.suggestions(name.repository, names.list_models())
        raise ModelNotFoundError(f"{error} {hint}".rstrip()) from error


def find_on_disk(model: str) -> Path | None:
    """A model that is a path here or lies in the library. It asks no other host."""
    if local := as_path(model):
        return local
    try:
        meaning = names.meaning_of(model)
    except ModelNotFoundError:
        return None
    if isinstance(meaning, LocalModel):
        return meaning.path if meaning.path.exists() else None
    if on_hub := parse_hub_name(meaning):
        if on_hub.has_prefix or not modelscope.is_default_hub():
            return hub.find_cached(on_hub.repository, on_hub.revision, on_hub.tag)
        meaning = modelscope.PREFIX + meaning
    listed = [one for one in names.list_models() if meaning in (one.name, split_tag(one.name)[0])]
    return listed[0].path if len(listed) == 1 else None


def as_path(name: str, start: str = "") -> Path | None:
    """The folder or the GGUF file, if the name is a path that exists. It may `start` elsewhere."""
    model = _without_file_scheme(name)
    if start and not model.startswith("~"):
        model = os.path.join(start, model)
    before_colon, _, after_colon = model.rpartition(":")
    place = Path(before_colon or model)
    # A Modelfile, or the folder of its project, often has the name of its model.
    if os.path.exists(place) and names.is_reserved(name) and not _holds_model(place):
        return None
    return _local(model, None) or _local(before_colon, after_colon)


def _holds_model(path: Path) -> bool:
    if path.is_dir():
        return any(name.lower().endswith(WEIGHT_SUFFIXES) for name in selection.list_files(path))
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
    return False


def _without_file_scheme(model: str) -> str:
    return path_of_url(model) if model.startswith("file://") else model


def _local(name: str, tag: str | None) -> Path | None:
    path = Path(os.path.expanduser(name)).absolute()
    if not name or not os.path.exists(path):
        return None
    if not path.is_dir():
        return path if tag is None else None
    files = selection.list_files(path)
    return path / selection.choose_gguf(name, files, tag) if selection.is_gguf(files, tag) else path
