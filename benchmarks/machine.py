"""What the figures are measured on."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from tokenmill import EngineConfig

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# For comparisons in which drafts would favour whichever side repeats itself more.
WITHOUT_DRAFTS = EngineConfig(speculative_mode="disable")


def processor() -> str:
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return platform.processor()
    pairs = (line.partition(":") for line in first_core.splitlines())
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    name = fields.get("model name", platform.machine())
    return f"{name} (family {fields.get('cpu family')}, model {fields.get('model')})"


def description() -> str:
    from tokenmill.backends.cpu.backend import CpuBackend  # It would add to a child's peak memory.

    backend, gibibytes = CpuBackend(), psutil.virtual_memory().total / 2**30
    cores = f"{backend.threads} core" + "s" * (backend.threads > 1)
    return (
        f"{processor()} with {cores}, `{backend.instruction_set}` kernels "
        f"and {gibibytes:.0f} GiB of memory, on {platform.system()}"
    )


def peak_megabytes(child: subprocess.Popen) -> float:
    """Waits for it to end well."""
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{child.args} failed"
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
