"""The process's file descriptors, and how many of them connections may take."""

import contextlib
import fcntl
import resource
import struct
import sys
import termios

import psutil


def descriptor_limit() -> int:
    """What `ulimit -n` shows."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def descriptors_for_clients() -> int:
    """Those that are free now, less a quarter of the limit for models, caches and peers."""
    return descriptor_limit() * 3 // 4 - psutil.Process().num_fds()


def most_unauthenticated() -> int:
    """How many connections to a port for peers may be in their handshake at once."""
    return min(128, descriptor_limit() // 8)


def unacknowledged_bytes(descriptor: int) -> int:
    """The bytes in a socket's send queue. Only Linux tells, and elsewhere it is 0."""
    with contextlib.suppress(OSError):
        return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
    return 0
