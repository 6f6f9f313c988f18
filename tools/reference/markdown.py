"""Turns the code's plain help texts into Markdown."""

import re
import textwrap
from collections.abc import Iterable, Sequence

_WIDTH = 120
_DEFAULT = re.compile(r"(.*) By default, (.*)\.", re.DOTALL)
# Marked code, a quoted example, a flag, a route, or a name with underscores.
_CODE = re.compile(
    r"`[^`]*`|(?<!\w)'[^' ][^']*[=:][^']*'|(?<![\w-])--[a-z][\w-]*"
    r"|(?<![\w.])/[a-z][\w/-]*|\w+\(\)|\b(?:[a-z]+|TOKENMILL)_\w+"
)


def code(text: str) -> str:
    return f"`{text}`"


def prose(text: str) -> str:
    """One line, in which names from the code are marked as such."""
    return _CODE.sub(lambda found: code(found[0].strip("`")), " ".join(text.split()))


def paragraph(text: str) -> str:
    return textwrap.fill(prose(text), _WIDTH, break_long_words=False, break_on_hyphens=False)


def split_default(help: str) -> tuple[str, str | None]:
    """Separates a last sentence of the form "By default, 512." from the meaning."""
    if found := _DEFAULT.fullmatch(" ".join(help.split())):
        return prose(found[1]), prose(found[2])
    return prose(help), None


def number(value: float) -> str:
    return f"{int(value):,}" if value == int(value) else str(value)


def with_range(kind: str, low: float | None, high: float | None, *, above: bool = False) -> str:
    """`above` says that `low` itself is not allowed."""
    if low is None:
        return kind if high is None else f"{kind} ≤ {number(high)}"
    if high is None:
        return f"{kind} {'>' if above else '≥'} {number(low)}"
    if low == high:
        return code(number(low))
    if above:
        return f"{kind} > {number(low)} and ≤ {number(high)}"
    return f"{kind}, {number(low)} to {number(high)}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(headings), *map(line, rows)])
