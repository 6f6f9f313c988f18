"""What a batch job shows while it runs: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from datetime import timedelta

from tokenmill.cli.output import notice
from tokenmill.system.logs import printable
from tokenmill.system.progress import progress_bar

_SECONDS_A_LINE = 30
_MOST_FAILURES_SHOWN = 20


class Progress:
    def __init__(self, total: int, earlier: int) -> None:
        """`earlier` rows have results from an earlier run."""
        self._total = total
        self._earlier = self._done = earlier
        self._tokens = 0
        self.failures = 0
        self._start = self._last_line = time.monotonic()
        if earlier:
            notice(f"{earlier} of {total} rows have results already.")
        self._bar = progress_bar("Rows", total, "row")
        # With the average of the whole run, the time left does not jump as a step's rows end.
        self._bar.smoothing = 0
        self._bar.n = self._bar.last_print_n = self._bar.initial = earlier

    def add_result(self, tokens: int) -> None:
        self._tokens += tokens
        self._advance()

    def add_failure(self, line: int, message: str) -> None:
        self.failures += 1
        if self.failures <= _MOST_FAILURES_SHOWN:
            self._bar.write(f"[Line {line}: {printable(message[:500])}]", file=sys.stderr)
        self._bar.set_postfix_str(f"{self.failures} failed", refresh=False)
        self._advance()

    def summary(self) -> str:
        text = f"{self._done - self.failures} of {self._total} rows have results"
        if self.failures:
            text += f", and {self.failures} failed"
        return f"{text}{f' ({self._rates()})' if self._tokens else ''}."

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.close()
        if error is not None:
            notice(f"{self.summary()} Run the same command, without --force, to go on.")

    def _advance(self) -> None:
        self._done += 1
        self._bar.update()
        if self._bar.disable and (now := time.monotonic()) > self._last_line + _SECONDS_A_LINE:
            self._last_line = now
            seconds_a_row = (now - self._start) / (self._done - self._earlier)
            left = timedelta(seconds=round(seconds_a_row * (self._total - self._done)))
            notice(f"{self._done} of {self._total} rows, {self._rates()}, {left} left.")

    def _rates(self) -> str:
        seconds = time.monotonic() - self._start
        rows = self._done - self._earlier
        return f"{rows / seconds:.2f} rows/s, {self._tokens / seconds:.0f} tokens/s"
