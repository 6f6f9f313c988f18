"""The process's file descriptors, and how many of them connections may take."""

import contextlib
import struct
import sys

import psutil

if sys.platform != "win32":
    import fcntl
    import resource
    import termios

# Python's `select` takes no more sockets on Windows, where files do not count.
_WINDOWS_SOCKETS = 512
# macOS starts a process with 256, and may refuse more than its OPEN_MAX.
_MACOS_USUAL, _MACOS_MOST = 256, 10240


def descriptor_limit() -> int:
    """What `ulimit -n` shows."""
    if sys.platform == "win32":
        limit = _WINDOWS_SOCKETS
    else:
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = sys.maxsize if soft == resource.RLIM_INFINITY else soft
    return limit


def can_raise_limit() -> bool:
    return sys.platform != "win32"


def raise_small_default_limit() -> None:
    if sys.platform == "darwin" and descriptor_limit() == _MACOS_USUAL:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _MACOS_MOST), most))


def descriptors_for_clients() -> int:
    """Those that are free now, less a quarter of the limit for models, caches and peers."""
    if sys.platform == "win32":
        taken = 0
    else:
        taken = psutil.Process().num_fds()
    return descriptor_limit() * 3 // 4 - taken


def most_unauthenticated() -> int:
    """How many connections to a port for peers may be in their handshake at once."""
    return min(128, descriptor_limit() // 8)


def unacknowledged_bytes(descriptor: int) -> int:
    """The bytes in a socket's send queue. Only Linux tells, and elsewhere it is 0."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
    return 0
