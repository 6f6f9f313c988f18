"""Network namespaces without a route out, since Ray looks for outside hosts. They need root."""

import contextlib
import ctypes
import os
import subprocess

from tests.support.faults import wait_until

HEAD_ADDRESS, OTHER_ADDRESS = "10.9.0.1", "10.9.0.2"
_NETWORK = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), "These tests need the right to make network namespaces")


def ip(arguments, prefix=()):
    subprocess.run([*prefix, "ip", *arguments.split()], check=True)


@contextlib.contextmanager
def isolated():
    """Moves this thread into a new namespace, with the threads and processes that it starts."""
    with open("/proc/thread-self/ns/net") as usual:
        _check(_libc.unshare(_NETWORK))
        try:
            ip("link set lo up")
            ip(f"address add {HEAD_ADDRESS}/32 dev lo")
            yield
        finally:
            _check(_libc.setns(usual.fileno(), _NETWORK))


@contextlib.contextmanager
def other_host():
    """A second namespace on a wire to this one. Yields the prefix that runs a command there."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        own = os.readlink("/proc/thread-self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != own)
        there = ["nsenter", f"--target={holder.pid}", "--net"]
        ip(f"link add near type veth peer name far netns {holder.pid}")
        for command in ("link set near up", f"route add {OTHER_ADDRESS} dev near"):
            ip(command)
        for command in (
            "link set lo up",
            f"address add {OTHER_ADDRESS}/24 dev far",
            "link set far up",
        ):
            ip(command, there)
        yield there
