"""Turns a model's name into a local folder or GGUF file, downloading what is missing."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.sources import git, hub, modelscope, remote, selection
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loaders.sources.mlc_cache import find_in_mlc_cache
from tokenmill.loaders.sources.policy import Policy, refuse_under

_TAGGED = re.compile(r"(?P<name>.*/[^/]*?):(?P<tag>[\w.-]+)(?P<revision>@[^/]+)?")
_HUB_PREFIX = re.compile(r"hf://|(https://)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*?)(\.git|/)?"
    r"((@|/tree/)(?P<revision>\S+?)/?|/(blob|resolve)/(?P<file_revision>[^/]+)/(?P<file>[^?]+\.gguf)(\?.*)?)?"
)
_MODELSCOPE_PREFIX = re.compile(
    r"modelscope://|(https://)?(?P<site>(www\.)?modelscope\.(cn|ai))/models/", re.IGNORECASE
)
# The tabs of a model's page on ModelScope, which a copied URL may end in.
_MODELSCOPE_TAB = re.compile(r"(?<=/)([^/]+/[^/]+)/(summary|files)/?$")


def locate(
    model: str, outline_in: Path | None = None, check: selection.ArchitectureCheck | None = None
) -> Path:
    """docs/models.md lists the forms of a name.

    With `outline_in`, a model on the hub or at a URL is not downloaded. That folder gets a copy
    without its weights' values, which can be planned but not run. `check` sees a model that
    is to be downloaded, before its weights.
    """
    model = _without_file_scheme(model)
    if local := _as_path(model):
        return local
    name, tag = _without_tag(model)

    on_modelscope = None if git.is_git_url(name) else _MODELSCOPE_PREFIX.match(name)
    site = on_modelscope["site"] if on_modelscope else None
    if site:
        name = _MODELSCOPE_TAB.sub(r"\1", name)
    prefix = on_modelscope or _HUB_PREFIX.match(name)
    if match := _HUB_NAME.fullmatch(name[prefix.end() :] if prefix else name):
        if not prefix and name.lower().endswith(".gguf"):
            raise ModelLoadError(f"The file {model} does not exist.")
        refuse_under(Policy.OFF, without_secrets(model))
        revision, tag = match["revision"] or match["file_revision"], tag or match["file"]
        if on_modelscope or (not prefix and modelscope.is_default_hub()):
            repository = modelscope.Repository(match["repository"], revision, site)
            return modelscope.locate_on_modelscope(repository, tag, check)
        cached = None if revision or tag else find_in_mlc_cache(match["repository"])
        return cached or hub.locate_on_hub(match["repository"], revision, tag, outline_in, check)
    if git.is_git_url(name) or ("://" in name and not prefix):
        refuse_under(Policy.OFF, without_secrets(model))
        if git.is_git_url(name):
            return git.clone(name, tag, check)
        return remote.download(name, tag, outline_in, check)
    raise ModelLoadError(
        f"No file or folder {without_secrets(model)!r} exists, and it is neither a URL nor a hub "
        "name, such as org/name, org/name@revision or org/name:Q4_K_M."
    )


def find_on_disk(model: str) -> Path | None:
    """A model that is a path here or lies in the hub's cache. It asks no other host."""
    if local := _as_path(_without_file_scheme(model)):
        return local
    name, tag = _without_tag(model)
    prefix = _HUB_PREFIX.match(name)
    if not (match := _HUB_NAME.fullmatch(name[prefix.end() :] if prefix else name)):
        return None
    revision = match["revision"] or match["file_revision"]
    return hub.find_cached(match["repository"], revision, tag or match["file"])


def _without_file_scheme(model: str) -> str:
    return unquote(model.removeprefix("file://")) if model.startswith("file://") else model


def _as_path(model: str) -> Path | None:
    before_colon, _, after_colon = model.rpartition(":")
    return _local(model, None) or _local(before_colon, after_colon)


def _without_tag(model: str) -> tuple[str, str | None]:
    tagged = _TAGGED.fullmatch(model)
    # Straight after a URL's host, the colon starts a port.
    if tagged is None or tagged["name"].rpartition("/")[0].endswith(":/"):
        return model, None
    return tagged["name"] + (tagged["revision"] or ""), tagged["tag"]


def _local(name: str, tag: str | None) -> Path | None:
    path = Path(os.path.expanduser(name)).absolute()
    if not name or not os.path.exists(path):
        return None
    if not path.is_dir():
        return path if tag is None else None
    names = selection.list_files(path)
    return path / selection.choose_gguf(name, names, tag) if selection.is_gguf(names, tag) else path
