"""Reading a model's files, with errors that name the file and the remedy."""

import json
import os
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ModelLoadError

_LFS_POINTER = b"version https://git-lfs"


def require_real_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise ModelLoadError(f"{path} is missing. Download or copy the model again.") from None
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be read: {error.strerror}.") from None
    if start == _LFS_POINTER:
        raise ModelLoadError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ends."""
    require_real_file(path)
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        return path.read_text(encoding)
    except UnicodeError as error:
        raise ModelLoadError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not os.path.lexists(path):
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(
            f"{path} is not valid JSON ({error}). Correct it, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object.")
    return content
