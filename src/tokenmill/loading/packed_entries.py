"""Finds the entries of the packed cache that belong to a model's files."""

import os
from pathlib import Path

from tokenmill.backends.cpu import packed_cache


def packed_entries(model: Path) -> list[packed_cache.Entry]:
    """The model's packed weights. A copy that `cp` has linked shares them with its original."""
    weights = weight_inodes(model)
    return [
        entry
        for entry in packed_cache.list_entries()
        if entry.model == str(model) or (entry.model and weights & weight_inodes(Path(entry.model)))
    ]


def weight_inodes(path: Path) -> set[tuple[int, int]]:
    """The device and inode of each file of a model's weights, which hard links have in common."""
    files = [*path.glob("*.safetensors"), *path.glob("*.bin")] if os.path.isdir(path) else [path]
    statuses = (file.stat() for file in files if os.path.isfile(file))
    return {(status.st_dev, status.st_ino) for status in statuses}
