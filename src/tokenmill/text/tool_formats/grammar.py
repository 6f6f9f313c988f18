"""The grammar of a model's calls, from the description of their format."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.contracts.reply_form import CallFormat, KeywordFormat, Slot, Tool
from tokenmill.text.grammar.any_order import any_order
from tokenmill.text.grammar.json_values import JsonValues, json_value
from tokenmill.text.grammar.lark import ANY_TEXT, either, literal
from tokenmill.text.grammar.patterns import search_terminal
from tokenmill.text.grammar.schema_faults import is_satisfiable
from tokenmill.text.grammar.schema_parts import TooComplexError, bounds, property_schemas
from tokenmill.text.grammar.schema_walk import Schema
from tokenmill.text.marker_patterns import KEY, KEY_REGEX, marker_of
from tokenmill.text.tool_formats.arguments import (
    PYTHON_CONSTANTS,
    Arguments,
    string_limits,
    text_limits,
)
from tokenmill.text.tool_formats.markup import Markup, containing

_HEX = "[0-9a-fA-F]"
_PYTHON_STRINGS = (
    rf"""/'([^'\\]|\\(["'\\nrt]|x{_HEX}{{2}}|u[0-9a-ce-f]{_HEX}{{3}}))*'/""",
    r'/"([^"\\]|\\["\\nrt])*"/',
)
_BARE_KEY = r"""[^\s:,"'<>\[\]{}][^:\n<>]*"""


def calls_grammar(markup: Markup, format: CallFormat, tools: Sequence[Tool], parallel: bool) -> str:
    """An expression for all that follows the start of the calls."""
    lark = markup.lark
    options = []
    for tool in tools:
        if format.keywords is None:
            arguments = json_value(lark, tool.parameters)
        else:
            arguments = _Keywords(markup, format.keywords, Arguments(tool)).whole()
        options.append(f"{markup.any_of(format.heads, literal(tool.name))} {arguments}")
    call = lark.rule(either(options))
    more = f"({markup.any_of(format.separators)} {call})*" if parallel and format.separators else ""
    end = markup.any_of(f"{end} " for end in format.ends)
    return lark.rule(f"{call} {more} {end}")


class _Keywords(JsonValues):
    """Values may be JSON, or be spelled as the template spells them."""

    def __init__(self, markup: Markup, format: KeywordFormat, arguments: Arguments) -> None:
        super().__init__(markup.lark, arguments.root)
        self._markup = markup
        self._format = format
        self._arguments = arguments
        self._has_bare_keys = format.quote not in ('"', "'")

    def whole(self) -> str:
        try:
            layouts = [rule for parts in self._arguments.layouts if (rule := self._layout(parts))]
        except (TooComplexError, RecursionError) as cause:
            raise self._arguments.unenforceable(cause) from None
        if not layouts:
            raise self._arguments.unenforceable("no arguments fit it.")
        return either(layouts)

    def _layout(self, parts: list[Schema]) -> str | None:
        needed = {key for part in parts for key in part.get("required", ())}
        keys = self._arguments.keys([parts])
        required: list[str] = []
        optional: list[str] = []
        for key in keys:
            if member := self._member(literal(key), property_schemas(parts, key)):
                (required if key in needed else optional).append(member)
            elif key in needed:
                return None
        other = None
        # A key that is written twice could differ from itself, and a pattern has its own schema.
        is_named_twice = KEY in self._format.values[0].close
        if not is_named_twice and not any("patternProperties" in part for part in parts):
            listed = f" & ~{either(map(literal, keys))}" if keys else ""
            schemas = [part.get("additionalProperties", True) for part in parts]
            other = self._member(self.lark.terminal(f"/{KEY_REGEX}/{listed}"), schemas)
        least, most = bounds(parts, "minProperties", "maxProperties")
        separator = self._markup.any_of([self._format.separator])
        return any_order(self.lark, required, optional, separator, other, least, most)

    def _member(self, key: str, schemas: Sequence[object]) -> str | None:
        markup, text = self._markup, self._format.text
        branches = self._arguments.branches(schemas)
        limits = [text_limits(branch) if text else None for branch in branches]
        options = []
        for slot in filter(None, (text, self._format.escaped_text)):
            options += self._texts(slot, key, [own for own in limits if own is not None])
        # Free text in a slot that names no type already spells every other value.
        slots = [slot for slot in self._format.values if slot != text or {} not in limits]
        others = [branch for branch, own in zip(branches, limits, strict=True) if own is None]
        values = [self._value([*parts, {"type": kind}]) for kind, parts in others if slots]
        if allowed := [value for value in values if value is not None]:
            for slot in slots:
                opening, close = markup.pattern(slot.open, key), markup.pattern(slot.close, key)
                options.append(f"{opening} {either(allowed)} {close}")
        return self.lark.rule(either(options)) if options else None

    def _texts(self, slot: Slot, key: str, limits: Sequence[Mapping[str, Any]]) -> list[str]:
        markup = self._markup
        opening = markup.pattern(slot.open.rstrip(), key, is_exact_end=True)
        if {} in limits:
            return [f"{opening} {markup.through(slot.close, key)}"]
        lead = slot.open[len(slot.open.rstrip()) :]
        return [
            f"{opening} {literal(lead)} {self._limited(own, slot.close, key)} {markup.gap}"
            for own in limits
            if is_satisfiable({"type": "string", **own})
        ]

    def _limited(self, limits: Mapping[str, Any], close: str, key: str = "") -> str:
        """A string and its closing pattern. One terminal has both, as the lexer is greedy."""
        body = f"({_text_terminal(limits)} & ~({containing(marker_of(close))}))"
        may_be_empty = is_satisfiable({"allOf": [dict(limits)], "const": ""})
        return self._markup.after(body, may_be_empty, close, key)

    def key(self, name: str) -> str:
        spellings = [super().key(name)]
        if self._has_bare_keys and name.replace("-", "_").isidentifier():
            spellings.append(literal(name))
        elif self._format.quote == "'" and repr(name) == f"'{name}'":
            spellings.append(literal(repr(name)))
        return either(spellings)

    def any_key(self) -> str:
        if self._has_bare_keys:
            return either([super().any_key(), f"/{_BARE_KEY}/"])
        python = [r"/'[^'\\\n]*'/"] if self._format.quote == "'" else []
        return either([super().any_key(), *python])

    def scalar(self, kind: str, schema: Schema | None) -> str:
        spellings = [super().scalar(kind, schema)]
        if kind in ("boolean", "null"):
            for spelling in PYTHON_CONSTANTS:
                value = {"True": True, "False": False}.get(spelling)
                is_of_kind = (value is None) == (kind == "null")
                if is_of_kind and (
                    not schema or is_satisfiable({"allOf": [schema], "const": value})
                ):
                    spellings.append(literal(spelling))
        elif kind == "string" and (limits := string_limits(schema)) is not None:
            spellings += self._quoted(limits)
        return either(spellings)

    def _quoted(self, limits: Mapping[str, Any]) -> list[str]:
        quote = self._format.quote
        if self._has_bare_keys:
            rest = (
                self._limited(limits, quote)
                if limits
                else self._markup.through(quote, "", (), True)
            )
            return [f"{self.lark.marker(quote)} {rest}"]
        if quote == '"':
            return []
        if limits:
            body = rf"""({_text_terminal(limits)} & /[^'"\\]*/)"""
            return [self.lark.terminal(f"{mark} {body} {mark}") for mark in map(literal, "'\"")]
        return [self.lark.terminal(string) for string in _PYTHON_STRINGS]


def _text_terminal(limits: Mapping[str, Any]) -> str:
    terminals = [ANY_TEXT]
    least, most = bounds([dict(limits)], "minLength", "maxLength")
    if least or most is not None:
        terminals.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    if "pattern" in limits:
        terminals.append(search_terminal(limits["pattern"]) or ANY_TEXT)
    for choices in (limits.get("enum"), [limits["const"]] if "const" in limits else None):
        if choices is not None:
            terminals.append(either(literal(text) for text in choices if isinstance(text, str)))
    return f"({' & '.join(terminals)})"
