"""Reading a model's files, with errors that name the file and the remedy."""

import io
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import webencodings

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.system.files import status_of, stays_inside

_BLOCK_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs"


def damaged(path: Path, problem: str) -> ModelLoadError:
    problem = " ".join(problem.split())[:400]
    return ModelLoadError(f"{path} is damaged or cut short ({problem}). Download it again.")


def require_inside(name: str, listed_by: object) -> str:
    if not stays_inside(name):
        raise ModelLoadError(f"{listed_by} names {name!r}, which lies outside the model's folder.")
    return name


def token_ids(settings: Mapping[str, Any], key: str, path: Path) -> frozenset[int]:
    stored = settings.get(key)
    ids = stored if isinstance(stored, list) else [] if stored is None else [stored]
    if not all(type(token) is int for token in ids):
        raise ModelLoadError(f"{path}: {key} must be token ids, not {stored!r}.")
    return frozenset(ids)


def require_flags(settings: Mapping[str, Any], keys: Iterable[str], path: Path) -> None:
    """Raises unless each of the keys is a boolean, since the text "false" would count as true."""
    for key in keys:
        if not isinstance(settings.get(key), bool | None):
            raise ModelLoadError(f"{path}: {key} must be true or false, not {settings[key]!r}.")


def require_real_file(path: Path) -> None:
    if is_lfs_pointer(path):
        raise ModelLoadError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def is_lfs_pointer(path: Path) -> bool:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would hang.
            raise ModelLoadError(f"{path} is not an ordinary file.")
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except FileNotFoundError:
        raise ModelLoadError(f"{path} is missing. Download or copy the model again.") from None
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be read: {error.strerror}.") from None


@dataclass(frozen=True)
class Stamp:
    """A file's identity, which differs once it has been written to or replaced."""

    content: tuple[int, int, int]
    """The inode, the size and the time of the last write."""
    changed_ns: int = field(hash=False)
    """Shows a write whose time was set back. It also moves with each hard link, as `cp` makes."""
    links: int = field(hash=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stamp) or self.content != other.content:
            return False
        return self.changed_ns == other.changed_ns or self.links != other.links


def stamp_of(file: Path | int) -> Stamp:
    return stamp_from(status_of(file))


def stamp_from(status: os.stat_result) -> Stamp:
    content = status.st_ino, status.st_size, status.st_mtime_ns
    return Stamp(content, status.st_ctime_ns, status.st_nlink)


def changed(path: Path) -> ModelLoadError:
    return ModelLoadError(f"{path} changed while the model was loading. Load the model again.")


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, or what a byte-order mark names. An error continues the input's name."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        problem = f"is not valid {error.encoding.upper()} at byte {error.start}"
        raise UnicodeError(f"{problem}. Save it as UTF-8.") from None
    if "\0" in text:
        raise UnicodeError("holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    return io.StringIO(text, newline=None).read()  # Every kind of line end becomes a line feed.


def read_text(path: Path) -> str:
    require_real_file(path)
    try:
        return decode_text(path.read_bytes())
    except UnicodeError as error:
        raise ModelLoadError(f"{path} {error}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not os.path.lexists(path):
        return {}
    if not isinstance(content := read_json_value(path), dict):
        raise ModelLoadError(f"{path} must hold a JSON object.")
    return content


def read_json_value(path: Path) -> Any:
    require_real_file(path)
    try:
        return json.loads(path.read_bytes())
    except UnicodeError as error:
        raise ModelLoadError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(
            f"{path} is not valid JSON ({error}). Correct it, or download it again."
        ) from None
