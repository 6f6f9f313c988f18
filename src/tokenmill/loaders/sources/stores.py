"""Lists the models on this machine: our own, and those that other programs have downloaded."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.gguf.parts import gguf_models, part_names, stem_of
from tokenmill.loaders.sources import created, downloads, hub, modelscope, ollama_store, selection
from tokenmill.loaders.sources.local_model import LocalModel, Store, plain_name, size_of
from tokenmill.loaders.sources.mlc_cache import list_mlc_cache
from tokenmill.system import variables
from tokenmill.system.storage import system_caches

logger = logging.getLogger(__name__)

# llama.cpp once named a download ORG_REPOSITORY_FILE, and a repository's name may hold an
# underscore too. Nearly all of them end in GGUF.
_FLAT_NAME = re.compile(r"(?P<org>[^_]+)_(?P<name>.+?gguf|[^_]+)_(?P<file>.+)", re.IGNORECASE)

WholeModel = Callable[[Path, str | None], Path | None]


def list_stores() -> list[LocalModel]:
    """Where two have one name, the later one gets its store's name before it."""
    stores = [
        created.list_created(),
        ollama_store.list_store(),
        _hub_layout(hub.cache_root(), "hub"),
        _modelscope_models(),
        (_model(one.source, "URL", one.model) for one in downloads.list_downloads()),
        (_model(name, "MLC", path, name) for name, path in list_mlc_cache()),
        _lm_studio_models(),
        _llama_cpp_models(),
    ]
    found: list[LocalModel] = []
    for store in stores:
        try:
            found.extend(store)
        except OSError as error:  # One closed folder must not hide the other programs' models.
            logger.warning("The library may lack some models: %s", error)
    models: dict[str, LocalModel] = {}
    for model in found:
        if plain_name(model.name) in models:
            model = replace(model, name=f"{model.store.replace(' ', '').lower()}/{model.name}")
        models.setdefault(plain_name(model.name), model)
    return list(models.values())


def _model(
    name: str, store: Store, path: Path, repository: str | None = None, file: str | None = None
) -> LocalModel:
    modified = path.stat().st_mtime
    return LocalModel(name, store, path, str(path), size_of(path), modified, (), repository, file)


def _models_in(
    folder: Path, names: Collection[str], whole_model_in: WholeModel
) -> Iterator[tuple[str, str | None, Path]]:
    """Each whole model's tag with its colon, its GGUF file and its path."""
    for file in [None, *gguf_models(selection.list_files(folder))]:
        path = whole_model_in(folder, file)
        if path is not None and (file or path.is_dir()):
            yield (f":{selection.tag_of(file, names)}" if file else ""), file, path


def _hub_layout(root: Path, store: Store) -> Iterator[LocalModel]:
    for snapshot in sorted(root.glob("models--*--*/snapshots/*")):
        repository = hub.repository_at(snapshot)
        names = hub.HubRecord(snapshot.parent).files_of(snapshot.name) or ()
        for tag, file, path in _models_in(snapshot, names, hub.whole_model_in):
            if path == hub.find_cached(repository, None, file, root):
                model = _model(repository + tag, store, path, repository, file)
            else:
                model = _model(f"{repository}@{snapshot.name}{tag}", store, path, None, file)
            if store == "hub" and re.fullmatch(r"(:[\w.-]+)?", tag):
                model = replace(model, source=f"hf://{repository}@{snapshot.name}{tag}")
            yield model


def _modelscope_models() -> Iterator[LocalModel]:
    for source, folder in modelscope.list_cache():
        for _, file, path in _models_in(folder, (), modelscope.whole_model_in):
            name = source + (f":{PurePosixPath(stem_of(file)).name}" if file else "")
            yield replace(_model(name, "ModelScope", path), source=name)


def _lm_studio_models() -> Iterator[LocalModel]:
    """It keeps PUBLISHER/REPOSITORY/FILE. Its folders of MLX weights do not run here."""
    root = _lm_studio_folder()
    for folder in sorted(root.glob("*/*")):
        repository = folder.relative_to(root).as_posix()
        files = selection.list_files(folder)
        for file in gguf_models(files):
            if _is_whole(folder / file):
                tag = selection.tag_of(file, files)
                yield _model(f"{repository}:{tag}", "LM Studio", folder / file, repository, file)


def _lm_studio_folder() -> Path:
    own = Path.home() / ".lmstudio"
    if not os.path.exists(own):
        own = Path.home() / ".cache" / "lm-studio"
    with contextlib.suppress(OSError, ValueError):
        own = Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip() or own)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return own / str(json.loads((own / "settings.json").read_bytes())["downloadsFolder"])
    return own / "models"


def _llama_cpp_models() -> Iterator[LocalModel]:
    """Newer releases use the hub's layout, and by default its cache. Older ones keep flat files."""
    root = Path(variables.LLAMA_CACHE.read() or system_caches() / "llama.cpp").resolve()
    if root != hub.cache_root():
        yield from _hub_layout(root, "llama.cpp")
    for name in gguf_models([path.name for path in root.glob("*")]):
        if not _is_whole(root / name):
            continue
        if parts := _FLAT_NAME.fullmatch(name):
            repository, file = f"{parts['org']}/{parts['name']}", parts["file"]
            tag = selection.tag_of(file, ())
            yield _model(f"{repository}:{tag}", "llama.cpp", root / name, repository, file)
        else:
            yield _model(stem_of(name), "llama.cpp", root / name)


def _is_whole(file: Path) -> bool:
    return all(os.path.isfile(file.with_name(part)) for part in part_names(file.name))


def copy_of(repository: str, tag: str | None, models: Collection[LocalModel]) -> LocalModel | None:
    """The model that holds these files of the hub, whichever program has downloaded them."""
    copies = [one for one in models if (one.repository or "").lower() == repository.lower()]
    if tag is None and (folders := [one for one in copies if one.file is None]):
        return folders[0]
    by_file = {one.file: one for one in reversed(copies) if one.file}
    try:
        return by_file[selection.choose_gguf(repository, by_file, tag)]
    except ModelLoadError:
        return None
