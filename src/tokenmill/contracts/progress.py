"""Progress bars, on standard error."""

from typing import Any

from tqdm import tqdm

# tqdm's monitor thread would outlive its bar and wake an idle process.
tqdm.monitor_interval = 0


def progress_bar(description: str, total: int, unit: str, *, shown: bool = True) -> "tqdm[Any]":
    """A bar that appears only where a person is watching."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        disable=None if shown else True,
    )
