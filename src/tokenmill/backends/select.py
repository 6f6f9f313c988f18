"""Finds the back end for a device name."""

import logging
from functools import cache

from tokenmill.config.models import checked_device
from tokenmill.contracts.backend import Backend
from tokenmill.contracts.errors import ConfigError
from tokenmill.system import hardware

logger = logging.getLogger(__name__)


def chosen_device(device: str, threads: int | None) -> str:
    """With `auto`, giving threads chooses the CPU."""
    if checked_device(device) != "auto":
        return device
    return "cpu" if threads is not None else best_device()


def open_backend(device: str, threads: int | None, is_invariant: bool | None = None) -> Backend:
    """`is_invariant` is the option `batch_invariant`."""
    kind, _, index = chosen_device(device, threads).partition(":")
    if kind == "cpu":
        from tokenmill.backends.cpu.backend import CpuBackend

        return CpuBackend(threads)
    if threads is not None and kind != "torch-cpu":
        raise ConfigError(f"threads has no effect on the {kind} device. Leave it out.")
    if is_invariant and kind not in ("cuda", "rocm", "vulkan", "metal"):
        raise ConfigError(
            f"batch_invariant holds on cpu, cuda, rocm, vulkan and metal, but not on {kind}."
        )
    if kind == "reference":
        from tokenmill.backends.reference.backend import ReferenceBackend

        return ReferenceBackend()
    if not hardware.has_extra(extra := hardware.extra_of(kind)):
        raise ConfigError(f"The device {kind} needs `{hardware.install_command(extra)}`.")
    if extra == "webgpu":
        from tokenmill.backends.wgpu.isolation import IsolatedBackend

        return IsolatedBackend(kind, int(index or 0))
    from tokenmill.backends.torch.backend import open_torch

    return open_torch(kind, int(index or 0), threads, is_invariant)


@cache
def best_device() -> str:
    """A real GPU whose extra is installed, or else the CPU, with a warning for each unused GPU."""
    for gpu in hardware.detect_gpus():
        reasons = []
        for device in gpu.devices:
            try:
                if not open_backend(device, None).is_software:
                    return device
                reasons.append(f"The device {device} has only a software adapter.")
            except ConfigError as error:
                reasons.append(str(error))
        logger.warning("This machine has %s, which is not used. %s", gpu.description, reasons[0])
    return "cpu"
