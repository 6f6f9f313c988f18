"""The calls of Windows that the standard library lacks. It can be imported only there."""

# ruff: noqa: E402

import sys

assert sys.platform == "win32"  # A type checker for another system skips the rest.

import _winapi
import ctypes
import errno
import msvcrt
import os
from ctypes import byref, wintypes
from pathlib import Path

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)

_SHARE_READ_WRITE_DELETE = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_FOLDERS_TOO = 0x02000000  # FILE_FLAG_BACKUP_SEMANTICS
_READ_ATTRIBUTES = 0x80
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION = 33
_FILE_BASIC_INFO = 0
_TICKS_BEFORE_1970 = 116_444_736_000_000_000  # of 100 ns, since 1601
_FILE_OBJECT = 1
_OWNER, _ACCESS_LIST = 1, 4
_EVERYONE = 1
_OWN_TOKEN = wintypes.HANDLE(-4)  # GetCurrentProcessToken()
_TOKEN_USER, _TOKEN_OWNER = 1, 4
# Full access for the system, administrators and the owner, for all inside too, and none inherited.
_PRIVATE = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)"


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("internal", ctypes.c_size_t * 2),
        ("offset", ctypes.c_uint64),
        ("event", wintypes.HANDLE),
    )


class _BasicInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("created", "read", "written", "changed")),
        ("attributes", wintypes.DWORD),
    )


def _require(has_succeeded: int) -> None:
    if not has_succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


def _create_file(path: str, access: int, creation: int, options: int = 0) -> int:
    create = _kernel.CreateFileW  # _winapi's garbles names outside the code page before 3.12.
    create.restype = ctypes.c_ssize_t
    sharing = _SHARE_READ_WRITE_DELETE
    handle: int = create(path, wintypes.DWORD(access), sharing, None, creation, options, None)
    if handle == -1:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = path
        raise error
    return handle


def open_movable(path: str, flags: int) -> int:
    """As `os.open` without O_TRUNC, but the file may be renamed or deleted while it is open."""
    access = _winapi.GENERIC_READ
    if flags & (os.O_WRONLY | os.O_RDWR):
        access |= _winapi.GENERIC_WRITE
    creation = _OPEN_EXISTING
    if flags & os.O_CREAT:
        creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    handle = _create_file(path, access, creation)
    return msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)


def lock(descriptor: int, is_shared: bool, waits: bool) -> None:
    """A lock keeps others from its bytes, so it covers one that lies beyond any file's end."""
    flags = (0 if is_shared else _EXCLUSIVE) | (0 if waits else _FAIL_IMMEDIATELY)
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
    is_locked = _kernel.LockFileEx(handle, flags, 0, 1, 0, byref(_Overlapped(offset=1 << 62)))
    if not is_locked and ctypes.get_last_error() == _LOCK_VIOLATION:
        raise BlockingIOError(errno.EAGAIN, "Another process holds the lock")
    _require(is_locked)


def changed_ns(file: Path | int) -> int:
    """When the content or the attributes last changed."""
    if isinstance(file, int):
        return _changed_ns(msvcrt.get_osfhandle(file))
    handle = _create_file(str(file), _READ_ATTRIBUTES, _OPEN_EXISTING, _FOLDERS_TOO)
    try:
        return _changed_ns(handle)
    finally:
        _winapi.CloseHandle(handle)


def _changed_ns(handle: int) -> int:
    info, read = _BasicInfo(), _kernel.GetFileInformationByHandleEx
    _require(read(wintypes.HANDLE(handle), _FILE_BASIC_INFO, byref(info), ctypes.sizeof(info)))
    return 100 * (int(info.changed or info.written) - _TICKS_BEFORE_1970)  # FAT lacks the first.


def is_own(folder: Path) -> bool:
    """Whether the owner is this user, or the group that an administrator's files belong to."""
    owner, descriptor = wintypes.LPVOID(), wintypes.LPVOID()
    if error := _security.GetNamedSecurityInfoW(
        str(folder), _FILE_OBJECT, _OWNER, byref(owner), None, None, None, byref(descriptor)
    ):
        raise ctypes.WinError(error)
    try:
        # A file system without owners, such as exFAT, names none, or everyone.
        if not owner or _security.IsWellKnownSid(owner, _EVERYONE):
            return True
        return _is_in_token(owner, _TOKEN_USER) or _is_in_token(owner, _TOKEN_OWNER)
    finally:
        _kernel.LocalFree(descriptor)


def _is_in_token(identity: ctypes.c_void_p, field: int) -> bool:
    """Each of these fields starts with a pointer to an identity."""
    value, size = (wintypes.LPVOID * 32)(), wintypes.DWORD()
    read = _security.GetTokenInformation
    _require(read(_OWN_TOKEN, field, value, ctypes.sizeof(value), byref(size)))
    return bool(_security.EqualSid(identity, wintypes.LPVOID(value[0])))


def keep_others_out(folder: Path) -> None:
    descriptor = wintypes.LPVOID()
    convert = _security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _require(convert(_PRIVATE, 1, byref(descriptor), None))
    try:
        _security.SetFileSecurityW(str(folder), _ACCESS_LIST, descriptor)  # exFAT refuses.
    finally:
        _kernel.LocalFree(descriptor)


def waiting_bytes(descriptor: int) -> int | None:
    """How many a pipe holds. None at its end, and for anything but a pipe."""
    try:
        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
    except OSError:
        return None
