"""Tells from file names alone which projector (llama.cpp's mmproj file) belongs to a GGUF model."""

import contextlib
import os
import re
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path, PurePosixPath

from tokenmill.loaders.gguf.parts import gguf_models, stem_of

_QUANTIZATION = re.compile(r"ud|i1|[it]?q\d\w*|(b?f|fp)(16|32)|(mx|nv)fp4|int[48]")
# These words stand in the names of unrelated models' files.
_COMMON_WORDS = ("mmproj", "model", "ggml", "text", "vision")
_PREFERRED_FLOATS = ("f16", "fp16", "bf16", "f32")


def is_projector_name(name: str) -> bool:
    own = PurePosixPath(name).name.lower()
    return "mmproj" in own and own.endswith(".gguf")


def projectors_of(model: str, names: Collection[str]) -> list[str]:
    """The files among `names` that may belong to `model`. Those in its own folder go first."""
    projectors = sorted(filter(is_projector_name, names))
    for folder in dict.fromkeys((PurePosixPath(model).parent, PurePosixPath())):
        if found := [name for name in projectors if PurePosixPath(name).parent == folder]:
            return found
    return projectors


def choose_projector(model: str, names: Collection[str]) -> str | None:
    """The one that is named after the model, or else the only one that a lone model has."""
    by_title: dict[tuple[str, ...], list[str]] = {}
    for name in projectors_of(model, names):
        by_title.setdefault(_title(name), []).append(name)
    if not by_title:
        return None
    title = _title(model)
    if matching := [own for own in by_title if own and title[: len(own)] == own]:
        return _in_best_precision(by_title[max(matching, key=len)], model)
    projectors, *others = by_title.values()
    folder = PurePosixPath(projectors[0]).parent
    near = (name for name in gguf_models(names) if PurePosixPath(name).is_relative_to(folder))
    is_clear = not others and all(_title(name) == title for name in near)
    return _in_best_precision(projectors, model) if is_clear else None


def _words(name: str) -> list[str]:
    return re.split(r"[-._ ]+", PurePosixPath(stem_of(name)).name.lower())


def _title(name: str) -> tuple[str, ...]:
    """The words that name the model, which come before any quantization."""
    words = takewhile(lambda word: not _QUANTIZATION.fullmatch(word), _words(name))
    return tuple(word for word in words if word not in _COMMON_WORDS)


def _in_best_precision(projectors: list[str], model: str) -> str:
    """Beside a quantized model, 8 bits lose nothing that matters, and encode twice as fast."""
    floats = [word for word in _words(model) if word in _PREFERRED_FLOATS]
    for wanted in (*(floats or ["q8"]), *_PREFERRED_FLOATS):
        for name in projectors:
            if wanted in _words(name):
                return name
    return projectors[0]


def files_around(model: Path) -> tuple[Path, list[str]]:
    """The folder in which a model's projector may lie, and the GGUF files there.

    Repositories keep a split model in a folder that is named after its quantization, and the
    projector above that. In the hub's cache, all of a snapshot is one repository.
    """
    folder = model.parent
    snapshot = next((own for own in model.parents if own.match("*--*/snapshots/*")), None)
    if snapshot is not None:
        return snapshot, _gguf_names(snapshot, "**/*")
    if any(map(_QUANTIZATION.fullmatch, _words(f"{folder.name}.gguf")[:1])):
        own_names = [f"{folder.name}/{name}" for name in _gguf_names(folder, "*")]
        return folder.parent, [*_gguf_names(folder.parent, "*"), *own_names]
    return folder, _gguf_names(folder, "*")


def _gguf_names(folder: Path, pattern: str) -> list[str]:
    with contextlib.suppress(OSError):  # A folder may let its files be read, but not listed.
        paths = (path for path in folder.glob(pattern) if path.suffix.lower() == ".gguf")
        return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]
    return []


def projector_beside(model: Path) -> Path | None:
    folder, names = files_around(model)
    chosen = choose_projector(model.relative_to(folder).as_posix(), names)
    return None if chosen is None else folder / chosen
