"""The places whose models a server can follow."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from tokenmill.catalog import library
from tokenmill.catalog.library import LocalModel
from tokenmill.contracts.errors import LibraryError, ModelNotFoundError
from tokenmill.loaders.gguf.parts import gguf_models, part_names, stem_of
from tokenmill.loaders.sources import names, selection
from tokenmill.loaders.sources.local_model import model_at


class Library:
    is_library = True

    def list_models(self) -> list[LocalModel]:
        return library.list_models()

    def change_mark(self) -> object:
        return library.change_mark()

    def find(self, name: str, models: Sequence[LocalModel], exact: bool) -> LocalModel | None:
        try:
            return names.find_among(name, models, exact)
        except (LibraryError, ModelNotFoundError):
            return None


class GgufFolder:
    """Each GGUF file in or under the folder is a model, named by its path there without `.gguf`."""

    is_library = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def list_models(self) -> list[LocalModel]:
        models = []
        for file in gguf_models(selection.list_files(self._folder)):
            path = self._folder / file
            with contextlib.suppress(FileNotFoundError):  # It was removed meanwhile.
                if all(path.with_name(part).is_file() for part in part_names(path.name)):
                    models.append(model_at(stem_of(file), path))
        return models

    def change_mark(self) -> object:
        try:
            return self._folder.stat().st_mtime_ns
        except OSError:
            return None

    def find(self, name: str, models: Sequence[LocalModel], exact: bool) -> LocalModel | None:
        stem = name.lower().removesuffix(".gguf")
        return next((model for model in models if model.name.lower() == stem), None)


def is_collection(folder: Path) -> bool:
    """Whether it is empty or holds several GGUF models, and not the quantizations of just one."""
    if not os.path.isdir(folder):
        return False
    files = selection.list_files(folder)
    if not selection.is_gguf(files, None):
        return not any(folder.iterdir()) and not names.is_reserved(str(folder))
    return len({_without_quantization(file) for file in gguf_models(files)}) > 1


def _without_quantization(file: str) -> str:
    stem = Path(stem_of(file)).name.lower()
    return stem.removesuffix(selection.tag_of(file, ()).lower()) or stem
