"""Finds the entries of the packed cache that belong to a model's files."""

import os
from collections.abc import Iterable
from pathlib import Path

from tokenmill.backends.cpu import packed_cache


def packed_entries(models: Iterable[Path]) -> dict[Path, list[packed_cache.Entry]]:
    """Each model's packed weights. A copy that `cp` has linked shares them with its original."""
    sources = [
        (entry, weight_inodes(Path(entry.model)))
        for entry in packed_cache.list_entries()
        if entry.model
    ]
    found = {}
    for model in models:
        weights = weight_inodes(model)
        found[model] = [
            entry for entry, inodes in sources if entry.model == str(model) or weights & inodes
        ]
    return found


def weight_inodes(path: Path) -> set[tuple[int, int]]:
    """The device and inode of each file of a model's weights, which hard links have in common."""
    files = [*path.glob("*.safetensors"), *path.glob("*.bin")] if os.path.isdir(path) else [path]
    statuses = (file.stat() for file in files if os.path.isfile(file))
    return {(status.st_dev, status.st_ino) for status in statuses}
