"""One model of the library."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE
from tokenmill.loaders.sources.projectors import projector_beside

Store = Literal[
    "created", "path", "Ollama", "hub", "ModelScope", "URL", "MLC", "LM Studio", "llama.cpp"
]


@dataclass(frozen=True)
class LocalModel:
    name: str
    store: Store
    path: Path
    """A folder, or the first part of a GGUF file."""
    source: str
    """A path or a hub name that leads to these files, whatever else the library holds."""
    size: int
    modified: float
    aliases: tuple[str, ...] = ()
    repository: str | None = None
    """The hub's org/name, if the files are an unchanged copy of its main branch."""
    file: str | None = None
    """The name of a GGUF file in that repository."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The other keys of a created model's entry, or the layers of Ollama's model by their kind."""

    @property
    def format(self) -> str:
        if not self.path.is_dir():
            return "GGUF"
        return "MLC" if (self.path / MLC_CONFIG_FILE).exists() else "safetensors"

    @property
    def digest(self) -> str:
        """It changes when the files or the settings do."""
        identity = (self.source, self.size, self.modified, self.settings)
        return hashlib.sha256(repr(identity).encode()).hexdigest()


def model_at(name: str, path: Path) -> LocalModel:
    """Files that no store lists."""
    return LocalModel(name, "path", path, str(path), size_of(path), path.stat().st_mtime)


def plain_name(name: str) -> str:
    """The form in which names are compared. As in Ollama, the tag `latest` is the same as none."""
    return name.lower().removesuffix(":latest")


def files_of(path: Path) -> list[Path]:
    """A folder's files, or all parts of a GGUF file."""
    paths = path.rglob("*") if path.is_dir() else map(path.with_name, part_names(path.name))
    return [file for file in paths if file.is_file()]


def size_of(path: Path) -> int:
    """With the projector of a GGUF model."""
    projector = projector_beside(path) if path.is_file() else None
    return sum(file.stat().st_size for file in filter(None, [*files_of(path), projector]))
