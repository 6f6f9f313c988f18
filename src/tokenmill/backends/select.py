"""Finds the back end for a device name."""

from tokenmill.contracts.backend import Backend
from tokenmill.contracts.errors import ConfigError


def checked_device(device: str) -> str:
    """Whether this machine has it shows only when it is opened."""
    if device not in ("auto", "cpu", "cpu:0", "reference"):
        raise ConfigError(f"The device {device!r} is not available. Use auto, cpu or reference.")
    return device


def open_backend(device: str, threads: int | None) -> Backend:
    if device in ("auto", "cpu", "cpu:0"):
        from tokenmill.backends.cpu.backend import CpuBackend

        return CpuBackend(threads)
    if device == "reference":
        from tokenmill.backends.reference.backend import ReferenceBackend

        if threads is not None:
            raise ConfigError("threads has no effect on the reference device. Leave it out.")
        return ReferenceBackend()
    raise ConfigError(f"The device {device!r} is not available. Use auto, cpu or reference.")
