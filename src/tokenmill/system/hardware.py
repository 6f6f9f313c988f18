"""Which GPUs this machine seems to have, found without importing any large library."""

import importlib.util
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

EXTRAS = {
    "audio": ("av",),
    "gpu": ("torch",),
    "webgpu": ("wgpu",),
    "cluster": ("ray",),
    "transformers": ("torch", "transformers"),
    "modelscope": ("modelscope_hub",),
    "s3": ("s3fs",),
    "redis": ("redis",),
}


@dataclass(frozen=True)
class DetectedGpu:
    """A GPU whose device files exist. Whether it works shows only when it is opened."""

    description: str
    devices: tuple[str, ...]
    """The device names that could run on it, the best first."""


def has_extra(extra: str) -> bool:
    return all(map(importlib.util.find_spec, EXTRAS[extra]))


def extra_of(device: str) -> str:
    return "webgpu" if device in ("vulkan", "metal") else "gpu"


def install_command(extra: str) -> str:
    return f"pip install 'tokenmill[{extra}]'"


def detect_gpus(root: Path = Path("/")) -> list[DetectedGpu]:
    """The GPUs of this machine, the best first."""
    if sys.platform == "darwin":
        is_apple = platform.machine() == "arm64"
        return [DetectedGpu("a Mac's GPU", ("mps", "metal") if is_apple else ("metal",))]
    if sys.platform == "win32":  # Every driver of a real GPU brings Vulkan's loader.
        loader = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "vulkan-1.dll")
        return [DetectedGpu("a GPU", ("vulkan",))] if loader.exists() else []
    found = []
    if any(root.glob("dev/nvidia[0-9]*")) or (root / "usr/lib/wsl/lib/libcuda.so").exists():
        found.append(DetectedGpu("an NVIDIA GPU", ("cuda", "vulkan")))
    if (root / "dev/kfd").exists():
        found.append(DetectedGpu("an AMD GPU", ("rocm", "vulkan")))
    if not found and (any(root.glob("dev/dri/renderD*")) or (root / "dev/dxg").exists()):
        found.append(DetectedGpu("a GPU", ("vulkan",)))
    return found
