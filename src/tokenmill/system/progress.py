"""Progress bars on standard error, and sizes, for people to read."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

OnProgress = Callable[[str, int, int], None]
"""Takes a file's name, the bytes that have arrived, and its size."""

_STANDARD_ERROR = 2
_listener: ContextVar[OnProgress | None] = ContextVar("download listener", default=None)


class _Cancelled(BaseException):
    """Carries a listener's exception past the handlers of a download's own errors."""


def progress_bar(
    description: str, total: int, unit: str, *, shown: bool = True, initial: int = 0
) -> "tqdm[Any]":
    """A bar that appears only where a person is watching."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its thread would outlive the bar, and wake an idle process.
    # tqdm asks sys.stderr, which Ray Serve replaces by a logger that claims to be a terminal.
    shown = shown and os.isatty(_STANDARD_ERROR)
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        disable=None if shown else True,
    )


@contextlib.contextmanager
def reporting_downloads(on_progress: OnProgress | None) -> Iterator[None]:
    """Downloads in this block call `on_progress` and show no bar. They stop if it raises."""
    token = _listener.set(on_progress)
    try:
        yield
    except _Cancelled as cancelled:
        raise cancelled.args[0] from None
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def download_progress(name: str, size: int, start: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of the file's bytes that are there."""
    listener = _listener.get()

    def report(done: int) -> None:
        bar.update(done - bar.n)
        try:
            if listener is not None:
                listener(name, done, size)
        except Exception as error:
            raise _Cancelled(error) from None

    with progress_bar(name, size, "B", shown=listener is None, initial=start) as bar:
        report(start)
        yield report


def readable_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"
