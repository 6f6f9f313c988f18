"""Answers go to standard output, and everything else to standard error."""

import sys
from collections.abc import Sequence


def write_answer(text: str) -> None:
    print(text, end="", flush=True)


def notice(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


def explain_length_stop(completion_tokens: int, max_tokens: int | None) -> None:
    if completion_tokens == max_tokens:
        notice(f"The reply was cut off at max_tokens, {max_tokens}.")
    else:
        notice("The reply was cut off: it filled the context window.")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
