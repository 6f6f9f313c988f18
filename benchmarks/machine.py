"""What the figures were measured on, and how they are summed up."""

import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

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


def peak_megabytes(child: subprocess.Popen) -> float:
    """Waits for it to end well."""
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{child.args} failed"
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, then the range."""
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
