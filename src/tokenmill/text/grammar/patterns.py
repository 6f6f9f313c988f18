"""Reads the regular expressions of JSON schemas, as far as their groups and assertions."""

import re

from llguidance import regex_to_lark

from tokenmill.text.grammar.lark import ANY_TEXT, either

_PIECE = re.compile(
    r"""\\k<\w+> | \\[1-9][0-9]* | \\.   # A back-reference, or any other escape
    | \[ (?: \\. | [^\]\\] )* \]?        # A class. An unclosed one is read once, to the end
    | \(\? <? [=!]                       # The start of a look-around
    | .""",
    re.VERBOSE | re.DOTALL,
)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\(k<|[1-9])")


def without_assertions(pattern: str) -> str:
    """A pattern that matches at least as much, without look-around or back-references."""
    kept: list[str] = []
    depth = 0
    for piece in _PIECE.findall(pattern):
        if depth or piece in _LOOK_AROUNDS:
            depth += piece.startswith("(") - (piece == ")")
            if not depth:  # A quantifier may follow.
                kept.append("(?:)")
        elif _BACK_REFERENCE.match(piece):
            kept.append("(?s:.*)")
        else:
            kept.append("(?:)" if piece in (r"\b", r"\B") else piece)
    return "".join(kept)


def search_terminal(pattern: str) -> str | None:
    """A Lark terminal for the texts with a match, or None if an anchor stands within a branch."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    options = []
    for pieces in branches:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[starts : len(pieces) - ends]
        if "^" in inner or "$" in inner:
            return None
        body = f"/(?:{regex_to_lark(''.join(inner), 'dw')})/"
        options.append(f"{'' if starts else ANY_TEXT} {body} {'' if ends else ANY_TEXT}")
    return either(options)
