"""How every benchmark gives its results: as Markdown, and as records for `benchmarks.report`."""

import json
import os
import statistics
from collections.abc import Sequence
from typing import Any

RECORDS_VARIABLE = "TOKENMILL_BENCH_RECORDS"
"""Names a file, to which each record is added at once as a line of JSON."""

Record = dict[str, Any]


def header(*columns: object) -> None:
    """Starts a table."""
    _emit({"columns": list(map(str, columns))})


def row(*cells: object, **data: object) -> None:
    """`data` is not shown. It is kept for the chart and the README."""
    _emit({"cells": list(map(str, cells)), **data})


def note(text: str) -> None:
    """A sentence that holds a measured figure, or a size that an option sets."""
    _emit({"note": text})


def peer(name: str, version: str) -> None:
    _emit({"peer": name, "version": version})


def as_markdown(record: Record) -> str:
    if "columns" in record:
        return f"\n{_line(record['columns'])}\n{'|---' * len(record['columns'])}|"
    if "cells" in record:
        return _line(record["cells"])
    if "peer" in record:
        return f"\n{record['peer']}: {record['version']}"
    return f"\n{record['note']}"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _emit(record: Record) -> None:
    print(as_markdown(record), flush=True)
    if path := os.environ.get(RECORDS_VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, then the range. A single value has no range."""
    middle, low, high = (
        f"{value:,.{digits}f}" for value in (statistics.median(values), min(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """One for each round, so that a slow minute of the machine affects both sides."""
    return [first / second for first, second in zip(numerators, denominators, strict=True)]


def at_least(target: float, values: Sequence[float]) -> str:
    """A target's cell, which says whether the median misses it."""
    return _target(f"at least {target:,g}", statistics.median(values) >= target)


def at_most(target: float, values: Sequence[float]) -> str:
    return _target(f"at most {target:,g}", statistics.median(values) <= target)


def _target(text: str, is_met: bool) -> str:
    return text if is_met else f"{text}, missed"


def headline(
    work: str, ours: Sequence[float], name: str, theirs: Sequence[float], lead: float, target: str
) -> list[str]:
    """The cells of a row in the README. `lead` is how many times as fast as the peer we are."""
    own, other = (statistics.median(values) for values in (ours, theirs))
    digits = int(min(own, other) < 50)
    return [work, f"{own:,.{digits}f}", f"{other:,.{digits}f} ({name})", f"{lead:.2f}", target]
