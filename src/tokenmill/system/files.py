"""Locks, permissions and names of files, with one meaning on POSIX systems and on Windows."""

import contextlib
import os
import re
import shutil
import stat
import sys
import time
import zlib
from pathlib import Path, PurePath
from typing import IO, Any
from urllib.parse import unquote

if sys.platform == "win32":
    import msvcrt

    from tokenmill.system import win32
else:
    import fcntl

# Windows takes these for a drive, a stream or a device, or drops their last character.
_SPECIAL_ON_WINDOWS = re.compile(
    r'.*[<>:"|?*\\].*|.*[. ]|(con|prn|aux|nul|conin\$|conout\$|com[\d¹²³]|lpt[\d¹²³]) *(\..*)?',
    re.IGNORECASE,
)
_SECONDS_FOR_READERS = 2
_POLL_SECONDS = 0.01


def open_movable(path: str | Path, flags: int, mode: int = 0o666) -> int:
    """As `os.open`, or as an `opener`. The file may be renamed or deleted while it is open."""
    if sys.platform == "win32":
        return win32.open_movable(os.fspath(path), flags)
    return os.open(path, flags, mode)


def read_replaceable(path: Path) -> bytes:
    """For a file that another thread or process may replace at this moment."""
    with open(path, "rb", opener=open_movable) as file:
        return file.read()


def read_start(path: str | os.PathLike[str], size: int) -> bytes:
    """At most `size` bytes, so that a huge or endless file costs no more than that."""
    with open(path, "rb") as file:
        return file.read(size)


def lock(descriptor: int, *, is_shared: bool = False, waits: bool = False) -> None:
    """Raises BlockingIOError if another holds the lock. It lasts until the file is closed."""
    if sys.platform == "win32":
        win32.lock(descriptor, is_shared, waits)
    else:
        kind = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind if waits else kind | fcntl.LOCK_NB)


def open_folder_to_lock(folder: Path) -> int:
    """Windows locks only files, so there one in the folder stands for it."""
    if sys.platform == "win32":
        return open_movable(folder / ".lock", os.O_RDWR | os.O_CREAT)
    return os.open(folder, os.O_RDONLY)


def replace(source: Path, target: Path, open_target: IO[Any] | None = None) -> None:
    """As `os.replace`. Windows replaces no open file, so there it closes the caller's
    `open_target` first, and waits a moment for other readers, such as a virus scanner."""
    if sys.platform == "win32":
        if open_target is not None:
            open_target.close()
        deadline = time.monotonic() + _SECONDS_FOR_READERS
        while time.monotonic() < deadline:
            with contextlib.suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(_POLL_SECONDS)
    return os.replace(source, target)


def remove_tree(folder: Path) -> None:
    """As `shutil.rmtree`. Windows deletes no read-only file, and git's objects are such."""
    if sys.platform == "win32":
        for path in folder.rglob("*"):
            if not path.is_symlink() and not os.access(path, os.W_OK):
                path.chmod(stat.S_IWRITE)
    shutil.rmtree(folder)


def status_of(file: Path | int) -> os.stat_result:
    """As `os.stat`, whose `st_ctime` on Windows is the time of creation and not of any change."""
    status = os.fstat(file) if isinstance(file, int) else file.stat()
    if sys.platform == "win32":
        changed = win32.changed_ns(file)
        named = {name: getattr(status, name) for name in ("st_mtime", "st_mtime_ns")}
        named |= {"st_ctime": changed / 1e9, "st_ctime_ns": changed}
        status = os.stat_result(tuple(status), named)
    return status


def disk_bytes(path: Path) -> int:
    """The space that a file takes. Its holes take none, except on Windows."""
    status = path.stat()
    if sys.platform == "win32":
        return status.st_size
    return status.st_blocks * 512


def native_handle(descriptor: int) -> int:
    """What native/runtime/platform.h takes for an open file."""
    if sys.platform == "win32":
        return msvcrt.get_osfhandle(descriptor)
    return descriptor


def drop_cached_pages(file: IO[bytes]) -> None:
    """Writes them out, and on Linux frees those that no process has mapped."""
    os.fsync(file.fileno())
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def user_tag() -> str:
    """Tells apart the users of a folder."""
    if sys.platform == "win32":
        return f"{zlib.crc32(os.fsencode(Path.home())):08x}"
    return str(os.getuid())


def make_private_folder(folder: Path) -> None:
    """Raises PermissionError if it is there already as a link, or as another user's."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if sys.platform == "win32":
        is_link = status.st_reparse_tag in (
            stat.IO_REPARSE_TAG_SYMLINK,
            stat.IO_REPARSE_TAG_MOUNT_POINT,
        )
        is_ours = not is_link and win32.is_own(folder)
    else:
        is_ours = status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode)
    if not is_ours:
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    if sys.platform == "win32":
        win32.keep_others_out(folder)
    elif status.st_mode & 0o077:
        folder.chmod(0o700)


def stays_inside(name: str) -> bool:
    """Whether a name with slashes, from a model or a client, means a file under its folder."""
    parts = name.split("/")
    if name.startswith("/") or ".." in parts or not name.isprintable():
        return False
    return sys.platform != "win32" or all(map(is_plain_on_windows, parts))


def is_plain_on_windows(name: str) -> bool:
    return name == "." or not _SPECIAL_ON_WINDOWS.fullmatch(name)


def path_of_url(url: str) -> str:
    """The path that follows `file://`. A drive has a slash before it there."""
    path = unquote(url.removeprefix("file://"))
    return re.sub(r"^/(?=[A-Za-z]:)", "", path) if sys.platform == "win32" else path


def is_written_as_path(name: str) -> bool:
    """Whether it starts as only a path does, and not as the name of a model."""
    return name.startswith((".", "~")) or bool(PurePath(name).root)
