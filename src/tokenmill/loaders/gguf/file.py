"""A model in a GGUF file, whole or split."""

from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import FindGgufLayout
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.gguf import own_layout
from tokenmill.loaders.gguf.header import read_header
from tokenmill.loaders.gguf.ollama import in_usual_spelling, skip_other_models
from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.gguf.pooling import read_pooling
from tokenmill.loaders.gguf.settings import check_version, read_config, read_generation_config
from tokenmill.loaders.gguf.store import GgufStore
from tokenmill.loaders.gguf.vocabulary import read_vocabulary


def read_gguf(path: Path, find_layout: FindGgufLayout) -> Checkpoint:
    headers = [read_header(path.with_name(name)) for name in part_names(path.name)]
    for number, (part, _) in enumerate(headers):
        place = part.get("split.no", int) or 0, part.get("split.count", int) or 1
        if place != (number, len(headers)):
            raise ModelLoadError(
                f"{part.path} is part {place[0] + 1} of {place[1]}, which its name does not say. "
                "Give the parts their names back, such as NAME-00001-of-00002.gguf."
            )
    metadata = headers[0][0]
    check_version(metadata)
    stored = (array for _, arrays in headers for array in arrays)
    metadata, renamed = in_usual_spelling(metadata, stored)
    arrays = ArrayCatalog(metadata.path, "the file's metadata", renamed)
    architecture = metadata.require("general.architecture", str)
    if architecture == own_layout.ARCHITECTURE:
        return own_layout.read_own_layout(metadata, arrays)
    skip_other_models(arrays)
    layout = find_layout(architecture, str(metadata.path))
    shapes = {array.name: array.shape for array in arrays.all}
    stated = read_pooling(metadata, arrays, layout)
    config = read_config(metadata, shapes, arrays.take_numbers, layout, stated.keys) | stated.config
    return Checkpoint(
        container="GGUF",
        scheme=None,
        config=config,
        generation_config=read_generation_config(metadata),
        config_origin=str(metadata.path),
        generation_origin=str(metadata.path),
        vocabulary=read_vocabulary(metadata),
        tensors=GgufStore(arrays, layout, config),
        pooling=stated.pooling,
    )
