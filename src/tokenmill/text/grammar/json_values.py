"""A grammar for the values of a schema as models write them in calls: keys come in any order.

llguidance's own compiler fixes the order of keys, so it gets only the scalars. A value is
described by a list of schemas, its parts, all of which it must fit.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.text.grammar.any_order import any_order, times
from tokenmill.text.grammar.lark import Lark, either, literal
from tokenmill.text.grammar.patterns import search_terminal
from tokenmill.text.grammar.schema_faults import is_satisfiable
from tokenmill.text.grammar.schema_parts import (
    TooComplexError,
    alternatives,
    bounds,
    item_schemas,
    kinds_of,
    property_schemas,
    scalar_schema,
)
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema

logger = logging.getLogger(__name__)

# Compact, spaced and indented layouts all fit, and no run of whitespace is endless.
_GAP = r"( |\n[ \t]{0,40})?"
_PLAIN = r'[^"\\\x00-\x1F]'
_HEX = "[0-9a-fA-F]"
# A surrogate comes only in a pair.
_CODE = rf"[0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_SCALARS = {
    "null": '"null"',
    "boolean": "/true|false/",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "string": rf'/"({_PLAIN}|\\(["\\\/bfnrt]|u({_CODE}|{_PAIR})))*"/',
}
_SCALAR_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_MOST_ALTERNATIVES = 20_000


def json_value(lark: Lark, schema: Mapping[str, Any]) -> str:
    """An expression for the values of a prepared schema."""
    return JsonValues(lark, schema).start()


class JsonValues:
    """Methods return None where no value fits. Subclasses may spell keys and scalars otherwise."""

    def __init__(self, lark: Lark, schema: Mapping[str, Any]) -> None:
        self.lark = lark
        self._root = dict(schema)
        self._rules: dict[frozenset[int], str | None] = {}
        self._reused: set[frozenset[int]] = set()
        self._described: list[Sequence[object]] = []
        """Keeps alive the schemas whose ids are keys."""
        self._alternatives = 0
        self._comma = lark.terminal(f"/,{_GAP}/")
        self._colon = lark.terminal("/: ?/")

    def start(self) -> str:
        try:
            if (rule := self._value([self._root])) is not None:
                return rule
        except (TooComplexError, RecursionError) as cause:
            logger.warning("A tool's arguments must keep the order of its schema: %s", cause)
        return self.lark.json(self._root)

    def key(self, name: str) -> str:
        return literal(json.dumps(name, ensure_ascii=False))

    def any_key(self) -> str:
        """It has one spelling for each name, so that no listed key can pass for another."""
        return rf'/"({_PLAIN}|\\["\\bfnrt])*"/'

    def key_of(self, text: str) -> str:
        """The keys whose names are the texts of a terminal, and need no escapes."""
        return rf'("\"" (/{_PLAIN}*/ & {text}) "\"")'

    def scalar(self, kind: str, schema: Schema | None) -> str:
        if schema is None:
            return self.lark.terminal(_SCALARS[kind])
        return self.lark.json(schema | {OPTIONS_KEY: _SCALAR_OPTIONS})

    def _value(self, schemas: Iterable[object]) -> str | None:
        described = [schema for schema in schemas if schema is not True]
        key = frozenset(map(id, described))
        if key in self._rules:
            self._reused.add(key)
            return self._rules[key]
        self._described.append(described)
        name = self._rules[key] = self.lark.declare()
        if options := list(dict.fromkeys(self._options(described))):
            self.lark.define(name, either(options))
            return name
        if key in self._reused:
            raise TooComplexError("a recursive part of it allows no value.")
        self._rules[key] = None
        return None

    def _options(self, schemas: Sequence[object]) -> Iterator[str]:
        for parts in alternatives(self._root, schemas):
            self._alternatives += 1
            if self._alternatives > _MOST_ALTERNATIVES:
                raise TooComplexError("it has too many alternatives.")
            for kind in kinds_of(parts):
                if kind in ("object", "array"):
                    option = self._object(parts) if kind == "object" else self._array(parts)
                    if option is not None:
                        yield option
                elif (schema := scalar_schema(kind, parts)) is None or is_satisfiable(schema):
                    yield self.scalar(kind, schema)

    def _array(self, parts: Sequence[Schema]) -> str | None:
        least, most = bounds(parts, "minItems", "maxItems")
        *leading, rest = map(self._value, item_schemas(parts))
        if None in (items := [*leading, rest]):
            most = items.index(None) if most is None else min(most, items.index(None))
        if most is not None and least > most:
            return None
        leading = (leading or [rest])[:most]
        left = None if most is None else most - len(leading)
        body = times(f"({self._comma} {rest})", max(least - len(leading), 0), left)
        for index, item in reversed(list(enumerate(leading))):
            body = self.lark.rule(f"{self._comma if index else ''} {item} {body}")
            body += "" if index < least else "?"
        return self._enclosed("[", body, "]")

    def _object(self, parts: Sequence[Schema]) -> str | None:
        needed = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        names = dict.fromkeys(name for part in parts for name in part.get("properties", ()))
        required: list[str] = []
        optional: list[str] = []
        for name in names | needed:
            if (value := self._value(property_schemas(parts, name))) is not None:
                member = f"{self.key(name)} {self._colon} {value}"
                (required if name in needed else optional).append(member)
            elif name in needed:
                return None
        other = self._other_members(parts, [self.key(name) for name in names | needed])
        least, most = bounds(parts, "minProperties", "maxProperties")
        if most is not None and max(least, len(required)) > most:
            return None
        if other is None and least > len(required) + len(optional):
            return None
        body = any_order(self.lark, required, optional, self._comma, other, least, most)
        return self._enclosed("{", body, "}")

    def _other_members(self, parts: Sequence[Schema], listed: Sequence[str]) -> str | None:
        """Members under keys that are not listed. A prepared schema's patterns do not overlap."""
        patterns = dict.fromkeys(p for part in parts for p in part.get("patternProperties", ()))
        keys: dict[str | None, str] = {}
        for pattern in patterns:
            if (text := search_terminal(pattern)) is None:
                raise TooComplexError(f"the pattern {pattern} has an anchor within it.")
            keys[pattern] = self.key_of(text)
        if keys:
            keys[None] = f"{self.key_of('/.*/')} & ~{either(keys.values())}"
        else:
            keys[None] = self.any_key()
        members = []
        for matched, key in keys.items():
            value = self._value(
                part.get("patternProperties", {}).get(
                    matched, part.get("additionalProperties", True)
                )
                for part in parts
            )
            if value is not None:
                unlisted = self.lark.terminal(f"{key} & ~{either(listed)}" if listed else key)
                members.append(f"{unlisted} {self._colon} {value}")
        return self.lark.rule(either(members)) if members else None

    def _enclosed(self, opening: str, body: str, closing: str) -> str:
        start = self.lark.terminal(f"/\\{opening}{_GAP}/")
        end = self.lark.terminal(f"/{_GAP}\\{closing}/")
        return f"{start} {body} {end}"
