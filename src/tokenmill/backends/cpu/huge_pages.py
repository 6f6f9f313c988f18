"""Whether a model's weights are mapped from their file or copied, which depends on huge pages."""

from collections.abc import Sequence
from pathlib import Path

from tokenmill.contracts.errors import ConfigError
from tokenmill.system import host, huge_pages, variables

# A copy leaves room for the KV cache and for a second process, which would map the file.
_ROOM_FOR_A_COPY = 3


def chosen_by_user() -> str:
    chosen = variables.WEIGHTS.read().strip().lower() or "auto"
    if chosen not in ("auto", "map", "copy"):
        raise ConfigError(f"TOKENMILL_WEIGHTS must be auto, map or copy, not {chosen!r}.")
    return chosen


def should_copy(size: int, nodes: Sequence[int], folder: Path) -> bool:
    """A copy pays where it gets huge pages and a file in `folder` does not, or can be spread over
    NUMA `nodes`. Elsewhere a mapping reads as fast."""
    if (chosen := chosen_by_user()) != "auto":
        return chosen == "copy"
    pays = bool(nodes) or (
        size >= huge_pages.SMALLEST_GAINING
        and huge_pages.exist_in_memory()
        and not huge_pages.exist_in_files(folder)
    )
    return pays and host.available_memory() >= _ROOM_FOR_A_COPY * size
