"""The files that clients upload for `/api/create`, which Ollama calls blobs.

Each is named by its SHA-256. Once a model has it, a symbolic link to that model's file takes its
place. So a second model can share the file, and removing the models frees its space.
"""

import asyncio
import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from tokenmill.contracts.errors import BadRequestError
from tokenmill.loaders.sources.created import uploads_folder
from tokenmill.server.errors import ApiError
from tokenmill.system.files import stays_inside
from tokenmill.system.progress import readable_size
from tokenmill.system.storage import write_atomically

_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^/\\\0]+(/[^/\\\0]+)?")
_LONGEST_NAME_BYTES = 200
_SPARE_DISK_BYTES = 500_000_000
_UNUSED_SECONDS = 24 * 3600


def upload_path(digest: str) -> Path:
    if not (match := _DIGEST.fullmatch(digest)):
        raise BadRequestError("A digest must be sha256: and 64 hexadecimal digits.")
    return uploads_folder() / match[1].lower()


async def receive(digest: str, pieces: AsyncIterator[bytes], size: int) -> bool:
    """Stores the file unless it is there, and says whether it did. `size` is 0 if unknown."""
    path = upload_path(digest)
    if path.exists():
        async for _ in pieces:  # A client that is still sending might not read the answer.
            pass
        return False
    uploads_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    await asyncio.to_thread(remove_unused)
    _require_space(size)
    found = hashlib.sha256()
    with write_atomically(path) as file:

        def write(piece: bytes) -> None:
            _require_space(len(piece))
            found.update(piece)
            file.write(piece)

        async for piece in pieces:
            await asyncio.to_thread(write, piece)
        if found.hexdigest() != path.name:
            raise BadRequestError(f"The digest does not match: it is sha256:{found.hexdigest()}.")
        file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())
    return True


@contextlib.contextmanager
def staged(files: Mapping[str, str]) -> Iterator[Path]:
    """A temporary folder with a hard link for each name, to the upload of that digest."""
    for name, digest in files.items():
        _check_name(name)
        if (parent := name.rpartition("/")[0]) in files:
            raise BadRequestError(f"{parent} cannot be both a file and a folder.")
        if not upload_path(digest).exists():
            raise BadRequestError(f"{name} was not uploaded. Send it to /api/blobs/{digest}.")
    with tempfile.TemporaryDirectory(dir=uploads_folder()) as folder:
        for name, digest in files.items():
            link = Path(folder, name)
            link.parent.mkdir(exist_ok=True)
            os.link(upload_path(digest).resolve(), link)
        yield Path(folder)


def hand_over(files: Mapping[str, str], folder: Path) -> None:
    """Drops the uploads, of which the library keeps those that it needs in `folder`."""
    for name, digest in files.items():
        path = upload_path(digest)
        path.unlink(missing_ok=True)
        if (folder / name).exists():
            # Where Windows allows no link, a client just uploads the file again.
            with contextlib.suppress(OSError):
                path.symlink_to(folder / name)


def remove_unused() -> None:
    """Removes the links to files that are gone, and what no model has taken for a day."""
    for path in uploads_folder().glob("*"):
        with contextlib.suppress(OSError):  # Another server may be doing the same.
            if path.is_symlink():
                if not path.exists():
                    path.unlink()
            elif time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _check_name(name: str) -> None:
    is_plain = _FILE_NAME.fullmatch(name) and "." not in name.split("/")
    if not is_plain or not stays_inside(name) or len(name.encode()) > _LONGEST_NAME_BYTES:
        raise BadRequestError(f"{name[:_LONGEST_NAME_BYTES]!r} is not a valid file name.")


def _require_space(size: int) -> None:
    if (free := shutil.disk_usage(uploads_folder()).free) < size + _SPARE_DISK_BYTES:
        message = (
            f"The file does not fit on the server's disk, which has {readable_size(free)} free."
        )
        raise ApiError(507, message, code="disk_full")
