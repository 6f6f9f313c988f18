"""Keeps clients from forging lines of the log, and from flooding it."""

import logging
import math
import time
import traceback

_SECONDS_BETWEEN_REPEATS = 60


def log_to_stderr() -> None:
    """Set up the log of one of tokenmill's own processes."""
    handler = logging.StreamHandler()
    handler.addFilter(escape_record)
    logging.basicConfig(format="tokenmill: %(message)s", handlers=[handler])


def escape_record(record: logging.LogRecord) -> bool:
    """A filter that makes a message one printable line, and indents its traceback.

    It is not a formatter, so that it also serves handlers with a format of their own, as Ray's.
    """
    record.msg, record.args = printable(record.getMessage()), ()
    if record.exc_info and (error := record.exc_info[1]) is not None:
        lines = "".join(traceback.format_exception(error)).rstrip("\n").split("\n")
        record.exc_text = "\n".join(f"  {printable(line)}" for line in lines)
    return True


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


class ThrottledLog:
    """Logs each warning at most once a minute, and counts those that it leaves out."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._history: dict[str, tuple[float, int]] = {}
        """By a warning's template: when it was last logged, and how often it has come since."""

    def warning(self, template: str, *arguments: object) -> None:
        logged_at, skipped = self._history.get(template, (-math.inf, 0))
        if (now := time.monotonic()) < logged_at + _SECONDS_BETWEEN_REPEATS:
            self._history[template] = (logged_at, skipped + 1)
            return
        self._history[template] = (now, 0)
        repeats = f" ({skipped} more since the last such line)" if skipped else ""
        self._logger.warning(template + repeats, *arguments)
