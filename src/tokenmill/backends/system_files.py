"""The small files in /proc and /sys, of which any may be absent."""

from pathlib import Path


def read_value(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
