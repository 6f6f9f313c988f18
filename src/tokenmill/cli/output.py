"""Answers go to standard output, and everything else to standard error."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.system.progress import readable_size


def write_answer(text: str) -> None:
    print(text, end="", flush=True)


def notice(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


def explain_length_stop(completion_tokens: int, max_tokens: int | None) -> None:
    if completion_tokens == max_tokens:
        notice(f"The reply was cut off at max_tokens, {max_tokens}.")
    else:
        notice("The reply was cut off by the context window, or by the model's own max_tokens.")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_facts(facts: Mapping[str, Any]) -> None:
    for name, value in facts.items():
        if isinstance(value, dict):
            total = sum(value.values())
            value = ", ".join(f"{format} {count / total:.0%}" for format, count in value.items())
        elif name.endswith("_bytes"):
            name, value = name.replace("_bytes", "_size"), readable_size(value)
        elif isinstance(value, bool):
            value = "yes" if value else "no"
        elif type(value) is int:
            value = f"{value:,}"
        if value is not None:
            print(f"{name.replace('_', ' '):<20} {value}")
