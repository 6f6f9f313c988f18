"""Translates a Lark grammar without recursion into one regular expression.

As a schema's `pattern`, that can be enforced within a string however a model quotes it.
"""

import json
import re

_TOKEN = re.compile(
    r"""(?P<space>\s+ | //.* | \#.* | ->\s*\w+)
    | %import\s+common(?:\.\w+|\s*\([\w\s,]+\))(?P<import>)(?![ \t]*->)
    | [?!]?(?P<head>\w+)(?:\.-?\d+)?[ \t]*:
    | (?P<name>[A-Za-z_]\w*)
    | "(?P<first>[^"\\])"\s*\.\.\s*"(?P<last>[^"\\])"
    | (?P<string>"(?:\\.|[^"\\\n])*")(?P<any_case>i\b)?
    | /(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[is]*)(?!\w)
    | ~\s*(?P<times>\d+(?:\s*\.\.\s*\d+)?)
    | (?P<operator>[()\[\]|*+?]|\{\d+(?:,\d*)?\})
    | (?P<unknown>\S+)""",
    re.VERBOSE,
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
# A rule is written out at each use, so a short grammar can have a huge expression.
_LONGEST = 100_000
_DEEPEST = 100


def to_regex(grammar: str) -> str:
    """Raises ValueError, with the cause, for a grammar that it cannot translate."""
    return _Rules(grammar).regex("start")


class _Rules:
    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[re.Match[str]]] = {}
        self._regexes: dict[str, str] = {}
        body = None
        for token in _TOKEN.finditer(grammar):
            if token["head"]:
                body = self._bodies[token["head"]] = []
            elif token.lastgroup not in ("space", "import"):
                if body is None or token["unknown"]:
                    raise ValueError(f"{token[0][:40]} is not supported")
                body.append(token)

    def regex(self, name: str, users: tuple[str, ...] = ()) -> str:
        if name not in self._bodies:
            if name not in _COMMON:
                raise ValueError(f"the rule {name} is not defined")
            return _COMMON[name]
        if name in users or len(users) > _DEEPEST:
            raise ValueError(f"the rule {name} is recursive, or nested too deeply")
        if name not in self._regexes:
            regex = ""
            for token in self._bodies[name]:
                regex += self._piece(token, (*users, name))
                if len(regex) > _LONGEST:
                    raise ValueError(f"the rule {name} is too large")
            self._regexes[name] = regex
        return self._regexes[name]

    def _piece(self, token: re.Match[str], users: tuple[str, ...]) -> str:
        if token["name"]:
            return f"(?:{self.regex(token['name'], users)})"
        if token["first"]:
            return f"[{_escaped(token['first'])}-{_escaped(token['last'])}]"
        if token["string"]:
            return f"(?{token['any_case'] or ''}:{_escaped(json.loads(token['string']))})"
        if token["regex"]:
            return f"(?{token['flags']}:{token['regex']})"
        if token["times"]:
            return "{" + ",".join(re.findall(r"\d+", token["times"])) + "}"
        return _BRACKETS.get(token[0], token[0])


def _escaped(text: str) -> str:
    return re.sub(r"(?![A-Za-z0-9])[\x00-\x7f]", lambda sign: f"\\x{ord(sign[0]):02x}", text)
