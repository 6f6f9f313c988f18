"""Writes a package's files, and never replaces or deletes one that is not a package's own."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.contracts.errors import ConfigError
from tokenmill.quant.bits import Bytes

MANIFEST = "tokenmill-package.json"
VERSION = 1
SHARD_BYTES = 16 << 20
"""Below the limit for one file on the usual static hosts."""

_STAGING_PREFIX = ".tokenmill-partial-"
_ABANDONED_AFTER_SECONDS = 3600


class Shard(NamedTuple):
    name: str
    size: int
    crc32: int


class PackageFolder:
    """Collects the files in a folder of its own, and lists each for the manifest."""

    def __init__(self, staging: Path) -> None:
        self._staging = staging
        self.files: dict[str, dict[str, Any]] = {}

    def write(self, name: str, content: bytes | bytearray) -> str:
        """`name` is a relative path with forward slashes. Returns it."""
        path = self._staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self.files[name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        return name

    def write_shards(self, stem: str, pieces: Iterable[Bytes]) -> list[Shard]:
        """Cuts a stream of bytes into the files STEM-00000.bin and so on."""
        shards: list[Shard] = []
        for content in _in_shards(pieces):
            name = self.write(f"{stem}-{len(shards):05}.bin", content)
            shards.append(Shard(name, len(content), zlib.crc32(content)))
        return shards

    def write_manifest(self, entries: Mapping[str, Any]) -> None:
        manifest = {"version": VERSION, **entries, "files": self.files}
        text = json.dumps(manifest, indent=1, allow_nan=False)
        (self._staging / MANIFEST).write_bytes(text.encode() + b"\n")


def _in_shards(pieces: Iterable[Bytes]) -> Iterator[bytearray]:
    shard = bytearray()
    for piece in pieces:
        rest = piece.data
        while len(rest):
            room = SHARD_BYTES - len(shard)
            shard += rest[:room]
            rest = rest[room:]
            if len(shard) == SHARD_BYTES:
                yield shard
                shard = bytearray()
    if shard:
        yield shard


def replaceable_files(output: Path, force: bool) -> set[str]:
    """The files of the package that `output` holds. Raises unless one may be written there."""
    if not os.path.lexists(output):
        return set()
    if not output.is_dir():
        raise ConfigError(f"{output} is a file. A package is a folder.")
    # Hidden files, such as a repository's, are never in the way.
    if all(name.startswith(".") for name in os.listdir(output)):
        return set()
    try:
        manifest = json.loads((output / MANIFEST).read_bytes())
        is_later, listed = manifest["version"] > VERSION, {MANIFEST, *manifest["files"]}
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise ConfigError(
            f"{output} holds other files than a package's. Name a new or empty folder."
        ) from None
    if is_later:
        raise ConfigError(f"{output} holds a package of a later tokenmill. Name another folder.")
    if not force:
        raise ConfigError(f"{output} holds a package already. --force replaces it.")
    return listed & _files_in(output)  # So no name in a manifest can lead out of the folder.


def _files_in(folder: Path) -> set[str]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder).as_posix() for path in paths}


@contextlib.contextmanager
def writing_package(output: Path, force: bool) -> Iterator[PackageFolder]:
    """An earlier package stays as it is unless the block succeeds."""
    replaceable_files(output, force)
    is_new = not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(output)
    staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=output))
    try:
        folder = PackageFolder(staging)
        yield folder
        _move(staging, [*folder.files, MANIFEST], output, replaceable_files(output, force))
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(output.iterdir()):
            output.rmdir()


def _remove_abandoned(output: Path) -> None:
    """A killed run leaves its files, while a live one adds a shard every few seconds."""
    for staging in output.glob(f"{_STAGING_PREFIX}*"):
        if time.time() - staging.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
            shutil.rmtree(staging, ignore_errors=True)


def _move(staging: Path, names: list[str], output: Path, old: set[str]) -> None:
    for name in names:
        if name not in old and os.path.lexists(output / name):
            raise ConfigError(f"{output / name} is in the way, and is no part of the old package.")
    for name in names:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        os.replace(staging / name, output / name)
    for name in old.difference(names):
        (output / name).unlink()
