"""The standard streams."""

import io
import os
import select
import sys
import time

if sys.platform == "win32":
    from tokenmill.system import win32

    END_OF_INPUT, NO_INPUT = "Ctrl-Z and Enter", "NUL"
else:
    END_OF_INPUT, NO_INPUT = "Ctrl-D", "/dev/null"

_POLL_SECONDS = 0.05


def prepare_output() -> None:
    if sys.stderr is None:  # It was closed, and `print` would fall back to standard output.
        sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 - needed to the end
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        # Windows would write a pipe or a file in an old code page, and change the line ends.
        if sys.platform == "win32" and not stream.isatty():
            encoding = None if "PYTHONIOENCODING" in os.environ else "utf-8"
            stream.reconfigure(encoding=encoding, newline="\n")
        # In a narrow locale, an escape shows more than a crash in the middle of an answer.
        stream.reconfigure(errors="backslashreplace")


def input_comes_within(seconds: float) -> bool:
    """Whether standard input, which is no terminal, has data or has ended by then."""
    if sys.platform == "win32":
        deadline = time.monotonic() + seconds
        while win32.waiting_bytes(sys.stdin.fileno()) == 0:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def wait_for_end_of_input() -> None:
    """Standard input is a pipe, which its writer has closed when this returns."""
    if sys.platform == "win32":
        # A read that waits would block the loading of every DLL that looks at the same pipe.
        while win32.waiting_bytes(0) is not None:
            time.sleep(_POLL_SECONDS)
    else:
        while os.read(0, 1):
            pass
