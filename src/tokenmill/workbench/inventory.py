"""Lists the models on this machine, and prunes tokenmill's cache of them."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tokenmill.backends.cpu import packed_cache
from tokenmill.loaders.gguf.parts import part_names, stem_of
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE
from tokenmill.loaders.sources import downloads, hub, modelscope, selection
from tokenmill.loaders.sources.mlc_cache import list_mlc_cache
from tokenmill.system.storage import home, remove_abandoned

_DAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class LocalModel:
    name: str
    container: str
    bytes: int
    packed_bytes: int
    """The size of its entries in the packed cache."""
    path: str


def list_models() -> list[LocalModel]:
    packed: Counter[str | None] = Counter()
    for entry in packed_cache.list_entries():
        packed[entry.model] += size_of(entry.path)
    found = [
        *_hub_models(),
        *_modelscope_models(),
        *list_mlc_cache(),
        *((d.source, d.model) for d in downloads.list_downloads()),
    ]
    # The packed cache also knows the folders and files that were given by their paths.
    paths = {str(path) for _, path in found}
    found += [
        (name, Path(name)) for name in packed if name and name not in paths and Path(name).exists()
    ]
    return [
        LocalModel(name, _container(path), _model_size(path), packed[str(path)], str(path))
        for name, path in sorted(found)
    ]


def _hub_models() -> Iterator[tuple[str, Path]]:
    from huggingface_hub import constants

    for snapshot in Path(constants.HF_HUB_CACHE).glob("models--*--*/snapshots/*"):
        cache = snapshot.parents[1]
        repository = cache.name.removeprefix("models--").replace("--", "/", 1)
        main = cache / "refs" / "main"
        is_main = main.is_file() and main.read_text().strip() == snapshot.name
        revision = "" if is_main else f"@{snapshot.name}"
        yield from _models_in(snapshot, repository + revision, hub.whole_model_in)


def _modelscope_models() -> Iterator[tuple[str, Path]]:
    for source, folder in modelscope.list_cache():
        yield from _models_in(folder, source, modelscope.whole_model_in)


def _models_in(
    folder: Path, source: str, whole_model_in: Callable[[Path, str | None], Path | None]
) -> Iterator[tuple[str, Path]]:
    for name in [None, *selection.gguf_models(selection.list_files(folder))]:
        path = whole_model_in(folder, name)
        if path is not None and (name or path.is_dir()):
            tag = f":{PurePosixPath(stem_of(name)).name}" if name else ""
            yield source + tag, path


def _container(path: Path) -> str:
    if not path.is_dir():
        return "GGUF"
    return "MLC" if (path / MLC_CONFIG_FILE).exists() else "safetensors"


def _model_size(path: Path) -> int:
    return sum(size_of(path.with_name(name)) for name in part_names(path.name))


def size_of(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def prune(unused_days: float, downloads_too: bool) -> Iterator[tuple[str, int]]:
    """Yields the name and the size of all that it removes. Other programs' caches stay."""
    remove_abandoned(packed_cache.folder())
    for entry in packed_cache.list_entries():
        size = size_of(entry.path)
        is_useless = entry.model is None or not Path(entry.model).exists()
        if is_useless or time.time() - entry.last_used >= unused_days * _DAY_SECONDS:
            packed_cache.remove(entry.path)
            yield f"packed weights of {entry.model or 'another version'}", size
    if not packed_cache.list_entries():
        for name in ("digests", "labels"):
            shutil.rmtree(home() / name, ignore_errors=True)
    for folder in downloads.remove_downloads(downloads_too):
        yield f"download {folder.name}", size_of(folder)
