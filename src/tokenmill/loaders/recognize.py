"""Tells a model's format from its files."""

import os
from pathlib import Path

from tokenmill.contracts.layouts import FindGgufLayout
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.huggingface.folder import read_huggingface
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE


def read_any_format(path: Path, find_gguf_layout: FindGgufLayout) -> Checkpoint:
    if not path.is_dir():
        # The gguf package is slow to import.
        from tokenmill.loaders.gguf.file import read_gguf

        return read_gguf(path, find_gguf_layout)
    if os.path.lexists(path / MLC_CONFIG_FILE):
        from tokenmill.loaders.mlc.folder import read_mlc

        return read_mlc(path)
    return read_huggingface(path)
