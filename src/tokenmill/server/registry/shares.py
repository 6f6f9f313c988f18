"""Divides a memory budget among a server's models by their sizes, without opening any."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.sources.locate import find_on_disk
from tokenmill.loaders.sources.projectors import projector_beside
from tokenmill.loading.checkpoints import find_recipe

MOST_SHARES = 4
"""A list of models that do not all fit is taken to have this many in use at a time."""
# What a model with an ordinary window holds beside its weights, roughly.
_GROWTH = 1.25
_FIXED_BYTES = 300_000_000


def window_share(own: int, others: Sequence[int], total: int) -> int:
    """A model's part of `total`, in proportion to its size among those that fit beside it.

    Where all fit, the parts add up to `total`, so no model's window displaces another model.
    """
    if own + sum(others) <= total:
        return total * own // (own + sum(others))
    together = [own]
    for size in sorted(others, reverse=True):
        if len(together) < MOST_SHARES and sum(together) + size <= total:
            together.append(size)
    return total * own // sum(together)


def estimated_bytes(entry: ModelEntry) -> int | None:
    """What the model holds when it is loaded, judged by its files. None if they are not here."""
    try:
        if (path := find_on_disk(entry.model)) is None:
            return None
        if path.is_dir():
            files = list(path.glob("*.safetensors")) or list(path.glob("*.bin"))
        else:
            files = [path.with_name(name) for name in part_names(path.name)]
            projector = entry.mmproj or projector_beside(path)
            files += [Path(projector)] if projector and os.path.isfile(projector) else []
        weights: float = sum(file.stat().st_size for file in files)
    except (OSError, ModelLoadError):  # The model's own load reports that.
        return None
    if entry.quantization is not None and path.is_dir():
        weights *= (find_recipe(entry.quantization).layers.bits + 0.5) / 16
    return int(_GROWTH * weights) + _FIXED_BYTES
