"""Models behind a URL that fsspec can read, such as s3://."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.sources import selection
from tokenmill.loaders.sources.downloads import downloaded, pieces_beside, without_secrets
from tokenmill.loaders.sources.outline import copy_outline
from tokenmill.loaders.sources.policy import Policy, refuse_under
from tokenmill.system import hardware
from tokenmill.system.progress import download_progress

_BLOCK_BYTES = 2**24
# The details by which fsspec's file systems tell one version of a file from another.
_VERSIONS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")


def download(
    url: str,
    tag: str | None,
    outline_in: Path | None = None,
    check: selection.ArchitectureCheck | None = None,
) -> Path:
    source = without_secrets(url)
    if tag is not None and source.lower().endswith(".gguf"):
        raise ModelLoadError(
            f"{source} is one file, so the tag :{tag} has no effect. Leave it out."
        )
    if outline_in is not None:
        refuse_under(Policy.READONLY, source)
        return _download(url, tag, None, copy_outline, outline_in)

    def fill(folder: Path) -> Path:
        return _download(url, tag, check, partial(_copy, pieces_beside(folder)), folder)

    return downloaded(url, tag, fill)


def _download(
    url: str,
    tag: str | None,
    check: selection.ArchitectureCheck | None,
    copy: Callable[[Any, str, Path], None],
    folder: Path,
) -> Path:
    from fsspec.core import url_to_fs

    source = without_secrets(url)
    try:
        system, root = url_to_fs(url)
        if source.lower().endswith(".gguf"):
            name = source.rpartition("/")[2]
            if check is not None:
                check.gguf_start(_start_of(system, root), source)
            for part in part_names(name):
                copy(system, part.join(root.rsplit(name, 1)), folder / part)
            return folder / part_names(name)[0]
        root = root.rstrip("/")
        names = [path.removeprefix(root).lstrip("/") for path in system.find(root, maxdepth=2)]
        if not any(names):
            raise FileNotFoundError("it is neither a folder with files nor a .gguf file")
        prefix = f"{root}/" if root else ""

        def fetch(name: str) -> None:
            copy(system, prefix + name, folder / name)

        return selection.gather(
            source, names, tag, folder, fetch, check, lambda name: _start_of(system, prefix + name)
        )
    except ModelLoadError:
        raise
    except ImportError as error:
        remedy = (
            f"Run `{hardware.install_command('s3')}`"
            if url.startswith("s3")
            else str(error).rstrip(".")
        )
        raise ModelLoadError(f"{source} needs another package. {remedy}.") from None
    except Exception as error:  # Each file system has errors of its own.
        reason = without_secrets(" ".join(f"{type(error).__name__}: {error}".split()))
        raise ModelLoadError(
            f"{source} cannot be downloaded ({reason}). Check the URL and the credentials."
        ) from error


def _open_from_start(system: Any, path: str, block_bytes: int) -> Any:
    """Over HTTP this streams, since a server may answer a range with the whole file."""
    return system.open(path, "rb", block_size=0 if "http" in system.protocol else block_bytes)


def _start_of(system: Any, path: str) -> bytes:
    with _open_from_start(system, path, selection.GGUF_PEEK_BYTES) as file:
        return bytes(file.read(selection.GGUF_PEEK_BYTES))


def _copy(pieces: Path, system: Any, path: str, target: Path) -> None:
    """Where the server tells a file's size and version, its bytes are kept for another attempt."""
    size, version = _size_and_version(system, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    piece = target
    if size and version:
        piece = pieces / hashlib.sha256(repr((path, size, version)).encode()).hexdigest()
        pieces.mkdir(exist_ok=True)
    start = piece.stat().st_size if piece != target and piece.exists() else 0
    with download_progress(target.name, size or 0, start) as report:
        if not (0 < start <= size and _append_rest(system, path, piece, size, report)):
            _copy_whole(system, path, piece, report)
    if version and _size_and_version(system, path) != (size, version):
        piece.unlink()  # It may hold parts of both versions.
        raise ModelLoadError(f"{target.name} has changed during its download. Try again.")
    if size is not None and piece.stat().st_size != size:
        raise OSError(f"{target.name} arrived with {piece.stat().st_size} of its {size} bytes")
    if piece != target:
        target.unlink(missing_ok=True)
        try:
            os.link(piece, target)  # A finished file too stays until the whole model is there.
        except OSError:
            piece.rename(target)


def _size_and_version(system: Any, path: str) -> tuple[Any, list[str]]:
    system.invalidate_cache()
    details = system.info(path)
    return details.get("size"), [str(details[key]) for key in _VERSIONS if key in details]


def _copy_whole(system: Any, path: str, target: Path, report: Callable[[int], None]) -> None:
    with _open_from_start(system, path, _BLOCK_BYTES) as source, target.open("wb") as file:
        while block := source.read(_BLOCK_BYTES):
            file.write(block)
            report(file.tell())


def _append_rest(
    system: Any, path: str, piece: Path, size: int, report: Callable[[int], None]
) -> bool:
    """False if the server sends no part of a file."""
    with system.open(path, "rb", block_size=_BLOCK_BYTES) as source, piece.open("ab") as file:
        try:
            source.seek(file.tell())
            while file.tell() < size and (block := source.read(_BLOCK_BYTES)):
                file.write(block)
                report(file.tell())
        except ValueError:
            return False
    return True
