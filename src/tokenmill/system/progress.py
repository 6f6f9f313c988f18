"""Progress bars on standard error, and sizes, for people to read."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(description: str, total: int, unit: str, *, shown: bool = True) -> "tqdm[Any]":
    """A bar that appears only where a person is watching."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its thread would outlive the bar, and wake an idle process.
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        disable=None if shown else True,
    )


def readable_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"
