"""The devices that stand in for GPUs, or the real one that TOKENMILL_TEST_DEVICE names."""

import os
import re

import torch
import triton

from tests.support.interpreter import extend_interpreter
from tokenmill.backends import select
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.target import Target
from tokenmill.backends.wgpu.backend import WgpuBackend

REAL = os.environ.get("TOKENMILL_TEST_DEVICE")
OTHER_DEVICES = [REAL] if REAL else ["torch-cpu", "triton", "vulkan"]
HALF_DEVICE = "torch-half"
"""Plain torch on the CPU in the half type of a GPU."""
KERNEL_DEVICE = REAL or "triton"
# The half type, whether it uses Triton, and whether it replays steps.
EMULATED = {
    "triton": (torch.float32, True, False),
    "triton-graphs": (torch.float32, True, True),
    "torch-graphs": (torch.float32, False, True),
    HALF_DEVICE: (torch.bfloat16, False, False),
}
# An input, a weight and a result are each rounded to bfloat16, by at most 2**-8.
HALF_ROUNDING = 3 * 2.0**-8
WORD_ROUNDING = 1e-3


if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
    extend_interpreter()


def is_webgpu(device):
    return device.startswith(("vulkan", "metal"))


def rounding_of(device, cache="f16"):
    """Real GPUs multiply in half types, and the CPU multiplies a cache of integers by words."""
    if device == "cpu" and cache != "f16":
        return WORD_ROUNDING
    return HALF_ROUNDING if device == REAL and not is_webgpu(device) else 0


def open_device(device, threads=None, is_invariant=None):
    """ "triton" is what runs on CUDA, in Triton's interpreter and without padding or graphs."""
    if is_webgpu(device):  # Without a process for each executor.
        kind, _, index = device.partition(":")
        return WgpuBackend(kind, int(index or 0))
    if device in EMULATED:
        target = Target(torch.device("cpu"), *EMULATED[device], is_invariant=bool(is_invariant))
        return TorchBackend(target, device)
    if device == "torch-cpu":  # Its threads would wait for the cores of other test processes.
        return select.open_backend(device, threads or 1)
    backend = select.open_backend(device, threads, is_invariant)
    if isinstance(backend, TorchBackend):  # Most tests load a model for a few steps.
        backend.warms_up = False
    return backend


def let_engines_open(monkeypatch, opener=open_device):
    """Engines then take the names of the devices that only tests have."""
    for module in ("load", "placement"):
        monkeypatch.setattr(f"tokenmill.loading.{module}.open_backend", opener)
    monkeypatch.setattr("tokenmill.config.models._DEVICES", re.compile(".+"))
