"""Translates llama.cpp's GBNF into Lark.

llguidance's lexer takes the longest match and never goes back. So every rule that leads to no
recursion becomes one terminal, within which all readings are followed. The library's own converter
does not do that for the root, and misreads escapes.
"""

import re
from collections.abc import Iterator

from tokenmill.text.grammar.lark import literal

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#.*)
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<string>(?:\\.|[^"\\])*)"
    | \[(?P<set>(?:\\.|[^\]\\])*)\]
    | (?P<operator>[()|*+?]|\{\s*\d+\s*(?:,\s*(?:\d+\s*)?)?\})
    | (?P<any>\.)
    | (?P<unknown>.)""",
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

_Rules = dict[str, list[re.Match[str]]]


def to_lark(text: str) -> str:
    """The Lark source for a GBNF grammar. Raises ValueError for text that is no grammar."""
    rules = _split_rules(text)
    terminals = _without_recursion(rules)
    names = {
        name: f"{'TERMINAL' if name in terminals else 'rule'}_{number}"
        for number, name in enumerate(rules)
    }
    lines = [f"{names[name]}: {' '.join(_translate(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _split_rules(text: str) -> _Rules:
    rules: _Rules = {}
    body = None
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "head":
            body = rules[token["head"]] = []
        elif token.lastgroup != "space":
            if body is None or token.lastgroup == "unknown":
                line = text.count("\n", 0, token.start()) + 1
                raise ValueError(f"line {line} has an unexpected {token[0][:40]!r}")
            body.append(token)
    used = {"root"}.union(*map(_references, rules.values()))
    if undefined := sorted(used - rules.keys()):
        raise ValueError(f"the rule {undefined[0]} is not defined")
    return rules


def _references(body: list[re.Match[str]]) -> set[str]:
    return {token["name"] for token in body if token["name"]}


def _without_recursion(rules: _Rules) -> set[str]:
    waits_for = {name: _references(body) for name, body in rules.items()}
    users: dict[str, list[str]] = {name: [] for name in rules}
    for name, references in waits_for.items():
        for reference in references:
            users[reference].append(name)
    settled = [name for name in rules if not waits_for[name]]
    for name in settled:  # The list grows as its users settle.
        for user in users[name]:
            waits_for[user].remove(name)
            if not waits_for[user]:
                settled.append(user)
    return set(settled)


def _translate(body: list[re.Match[str]], names: dict[str, str]) -> Iterator[str]:
    is_empty = True
    for token in body:
        if is_empty and token[0] in ("|", ")"):
            yield '""'
        is_empty = token[0] in ("|", "(")
        match token.lastgroup:
            case "name":
                yield names[token[0]]
            case "string":
                yield literal("".join(map(_decode, _CHARACTER.findall(token["string"]))))
            case "set":
                yield _character_set(token["set"])
            case "any":
                yield "/(?s:.)/"
            case _:
                yield "".join(token[0].split())
    if is_empty:
        yield '""'


def _character_set(members: str) -> str:
    characters = _CHARACTER.findall(members.removeprefix("^"))
    parts = ["^"] if members.startswith("^") else []
    for index, character in enumerate(characters):
        joins_range = character == "-" and 0 < index < len(characters) - 1
        parts.append("-" if joins_range else f"\\x{{{ord(_decode(character)):x}}}")
    return f"/[{''.join(parts)}]/"


def _decode(character: str) -> str:
    if len(character) > 2:
        code = int(character[2:], 16)
        if code > 0x10FFFF or 0xD800 <= code < 0xE000:
            raise ValueError(f"{character} is not a character")
        return chr(code)
    if len(character) == 2 and character[1].isalnum() and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not a known escape")
    return _ESCAPES.get(character[1], character[1]) if len(character) == 2 else character
