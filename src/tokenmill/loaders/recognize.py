"""Tells a model's format from its files."""

import os
from pathlib import Path

from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.huggingface.folder import read_huggingface
from tokenmill.loaders.mlc.folder import read_mlc
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_dir():
        # The gguf package is slow to import.
        from tokenmill.loaders.gguf.file import read_gguf

        return read_gguf(path)
    return read_mlc(path) if os.path.lexists(path / MLC_CONFIG_FILE) else read_huggingface(path)
