"""Reads a model's calls as they arrive, from the description of their format."""

import ast
import contextlib
import json
from collections.abc import Sequence
from typing import Protocol

from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.reply_form import CallFormat, KeywordFormat, Slot, Tool
from tokenmill.text.grammar.schema_parts import property_schemas
from tokenmill.text.marker_patterns import NAME, marker_of, units
from tokenmill.text.scanner import EndOfText, Reading, Scanner, Sink
from tokenmill.text.tool_formats.arguments import PYTHON_CONSTANTS, Arguments, Branch, text_limits

_PYTHON_TYPES = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
    "string": (str,),
}
# Templates write control characters into quoted strings, which neither JSON nor Python takes.
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}


class CallSink(Protocol):
    def start_call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """The next piece of the latest call's arguments, which join into a JSON object."""


class CallParser:
    def __init__(self, scanner: Scanner, format: CallFormat, tools: Sequence[Tool]) -> None:
        self.format = format
        self._scanner = scanner
        self._tools = {tool.name: tool for tool in tools}

    def name_after(self, leads: Sequence[str]) -> Reading[str | None]:
        """Read one of the leads and a call's head, if they come next."""
        sign = arguments_sign(self.format)
        patterns = [lead + head + sign for lead in leads for head in self.format.heads]
        name = yield from self._scanner.match(patterns, self._tools)
        if name is not None and sign:
            self._scanner.put_back(sign)
        return name

    def read(self, first_name: str, sink: CallSink) -> Reading[None]:
        """Read all that follows the first head."""
        scanner, format = self._scanner, self.format
        name: str | None = first_name
        while name is not None:
            sink.start_call(name)
            if format.keywords is None:
                yield from scanner.copy_json(sink.arguments)
            else:
                arguments = Arguments(self._tools[name])
                yield from self._read_keywords(format.keywords, arguments, sink.arguments)
            name = yield from self.name_after(format.separators)
        yield from self._expect(sorted(format.ends, key=len, reverse=True))

    def _read_keywords(
        self, format: KeywordFormat, arguments: Arguments, sink: Sink
    ) -> Reading[None]:
        keys = arguments.keys(arguments.layouts)
        texts = [slot for slot in (format.escaped_text, format.text) if slot is not None]
        slots = list(dict.fromkeys([*texts, *format.values]))
        sink("{")
        is_first = True
        while found := (yield from self._key(slots, "" if is_first else format.separator, keys)):
            slot, key = found
            sink(f"{'' if is_first else ', '}{_quoted(key)}: ")
            if slot in texts:
                layouts = [property_schemas(parts, key) for parts in arguments.layouts]
                branches = [branch for own in layouts for branch in arguments.branches(own)]
                yield from self._read_text(slot, branches if slot in format.values else None, sink)
            else:
                yield from _copy_value(self._scanner, format.quote, sink)
            yield from self._expect([slot.close], [key])
            is_first = False
        if self._scanner.has_ended:
            raise EndOfText
        sink("}")

    def _key(
        self, slots: Sequence[Slot], lead: str, keys: Sequence[str]
    ) -> Reading[tuple[Slot, str] | None]:
        for slot in slots:
            if (key := (yield from self._scanner.match([lead + slot.open], keys))) is not None:
                return slot, key
        return None

    def _read_text(self, slot: Slot, branches: list[Branch] | None, sink: Sink) -> Reading[None]:
        """`branches` decide the type of a value whose slot does not name it."""
        scanner, marker = self._scanner, marker_of(slot.close)
        kinds = {branch[0] for branch in branches or () if text_limits(branch) is None}
        quote = self.format.keywords.quote if self.format.keywords else '"'
        if branches and all(text_limits(branch) is None for branch in branches):
            yield from _copy_value(scanner, quote, sink)
            return
        yield from scanner.take(slot.open[len(slot.open.rstrip()) :])
        endings = [slot.close[: slot.close.index(marker)] + marker, marker]
        if kinds:
            sink(_typed((yield from scanner.read_until(*endings)), kinds))
        else:
            yield from _copy_string(scanner, endings, sink)
        scanner.put_back(marker)

    def _expect(self, patterns: Sequence[str], fillings: Sequence[str] = ()) -> Reading[None]:
        if (yield from self._scanner.match(patterns, fillings)) is None:
            raise EndOfText if self._scanner.has_ended else malformed()


def arguments_sign(format: CallFormat) -> str:
    """What tells a call from a sentence that starts with a tool's name, if its head does not."""
    is_only_name = format.keywords is None and units(format.heads[0]) == (NAME,)
    return "{" if is_only_name else ""


def malformed() -> GenerationError:
    return GenerationError("The model wrote a malformed tool call.")


def _copy_value(scanner: Scanner, quote: str, sink: Sink) -> Reading[None]:
    """Pass on as JSON a value that may have Python's spellings, other quotes and bare keys."""
    nesting: list[str] = []
    previous = ""
    while nesting or not previous:
        yield from scanner.skip_space()
        if sign := (yield from scanner.take(*"{[]},:")):
            if sign in "{[":
                nesting.append(sign)
            elif not nesting:
                raise malformed()
            elif sign in "]}":
                nesting.pop()
            sink(sign + " " * (sign in ",:"))
        elif (yield from scanner.peek('"')):
            yield from scanner.copy_json(lambda text: sink(text.translate(_ESCAPES)))
        elif (yield from scanner.peek("'")):
            sink(_quoted(_python_string((yield from scanner.read_string("'")))))
        elif (yield from scanner.take(quote)):
            yield from _copy_string(scanner, [quote], sink)
        elif previous in ("{", ",") and nesting[-1] == "{":
            sink(_quoted((yield from scanner.read_until(":"))))
            scanner.put_back(":")
        elif word := (yield from scanner.read_word()):
            sink(PYTHON_CONSTANTS.get(word, word))
        else:
            raise malformed()
        previous = sign or "value"


def _python_string(source: str) -> str:
    try:
        return str(ast.literal_eval(source.translate(_ESCAPES)))
    except (SyntaxError, ValueError):
        raise malformed() from None


def _copy_string(scanner: Scanner, endings: Sequence[str], sink: Sink) -> Reading[None]:
    def copy(text: str) -> None:
        if not scanner.has_ended:  # What is left then is the start of the closing tag.
            sink(_quoted(text)[1:-1])

    sink('"')
    if not (yield from scanner.copy_until(endings, copy)):
        raise EndOfText
    sink('"')


def _typed(text: str, kinds: set[str]) -> str:
    """The JSON for a value of a union: another of its types if the text spells one."""
    scanner, pieces = Scanner(), list[str]()
    scanner.text = text + " "
    scanner.has_ended = True
    with contextlib.suppress(EndOfText, GenerationError, ValueError, RecursionError):
        next(_copy_value(scanner, '"', pieces.append), None)
        value = json.loads("".join(pieces))
        if not scanner.text.strip() and any(type(value) in _PYTHON_TYPES[kind] for kind in kinds):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
