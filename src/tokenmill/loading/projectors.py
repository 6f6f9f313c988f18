"""Gives a GGUF model its vision tower, or the reason why it has none.

A file that the user has named must fit. One that was only found nearby never stops the load.
"""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tokenmill.config.models import NO_PROJECTOR
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.gguf.projector import holds_tower, read_projector, with_tower
from tokenmill.loaders.gguf.store import GgufStore
from tokenmill.loaders.sources import projectors
from tokenmill.models.family import find_projector_layout

logger = logging.getLogger(__name__)

# Ollama chose such a projector for its model. If it does not fit, the model runs without pictures.
_OLLAMA_BLOB = re.compile(r"sha256-[0-9a-f]{64}")
_NONE_FOUND = (
    "it is a GGUF file without an mmproj file. If the model has one, `tokenmill pull` fetches it "
    "from the Hub. Or put it beside the model, or name it with --mmproj"
)


def add_projector(
    path: Path, text: Checkpoint, named: str | None, check: Callable[[Checkpoint], object]
) -> Checkpoint:
    """`named` is the option `mmproj`. `check` raises unless the tensors fit the model's plan."""
    if not isinstance(text.tensors, GgufStore):  # A converted model holds its tower.
        if named is not None:
            raise ConfigError(
                f"mmproj is for GGUF files in llama.cpp's layout. {path} holds all of its own "
                "weights, so leave it out."
            )
        return text
    if named == NO_PROJECTOR:
        return replace(text, image_refusal=f"mmproj is {NO_PROJECTOR}")
    if named is not None:
        if not os.path.isfile(file := Path(named).expanduser().absolute()):
            raise ModelLoadError(f"mmproj names {file}, which is not a file.")
        if not _OLLAMA_BLOB.fullmatch(file.name):
            return _joined(path, text, file, check)
        found: Path | None = file
    elif text.pooling is not None:
        return text
    else:
        found = path if holds_tower(text.tensors) else projectors.projector_beside(path)
    if found is None:
        return replace(text, image_refusal=_why_none(path))
    try:
        return _joined(path, text, found, check)
    except ModelLoadError as error:
        return _text_only(path, text, str(error).rstrip("."))


def _joined(
    path: Path, text: Checkpoint, file: Path, check: Callable[[Checkpoint], object]
) -> Checkpoint:
    projector = read_projector(file)
    if projector.kind is None:
        return _text_only(path, text, f"{file.name} holds no vision tower")
    layout = find_projector_layout(projector.kind)
    if layout is None:
        return _text_only(path, text, f"its projector type {projector.kind!r} is not supported")
    if key := next((key for key in layout.refused_keys if projector.values.get(key)), None):
        return _text_only(path, text, f"its projector sets {key}, which is not supported")
    try:
        whole = with_tower(text, projector, layout)
        check(whole)
    except ModelLoadError as error:
        raise ModelLoadError(f"{file.name} does not fit {path.name}. {error}") from None
    return whole


def _text_only(path: Path, text: Checkpoint, cause: str) -> Checkpoint:
    logger.warning("%s takes no images, since %s.", path.name, cause)
    # Clients get this cause, and have no need to know the server's folders.
    return replace(text, image_refusal=cause.replace(f"{path.parent}{os.sep}", ""))


def _why_none(path: Path) -> str:
    folder, names = projectors.files_around(path)
    if near := projectors.projectors_of(path.relative_to(folder).as_posix(), names):
        return (
            f"the names of the files beside it do not tell which model {' or '.join(near[:5])} "
            "belongs to. Name its projector with --mmproj"
        )
    return _NONE_FOUND
