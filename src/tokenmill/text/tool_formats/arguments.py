"""What a tool's schema says of arguments that are written one by one."""

from collections.abc import Iterator, Sequence
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.patterns import search_terminal
from tokenmill.text.grammar.schema_parts import (
    TooComplexError,
    alternatives,
    kinds_of,
    scalar_schema,
)
from tokenmill.text.grammar.schema_walk import Schema

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Python's constants, with their spellings in JSON."""
_MOST_BRANCHES = 1000
# llguidance has these only for JSON strings.
_QUOTED_KEYWORDS = {"format", "allOf"}

Branch = tuple[str, list[Schema]]
"""A JSON type, and the schemas that a value of it must all fit."""


class Arguments:
    def __init__(self, tool: Tool) -> None:
        self.name = tool.name
        self.root: Schema = dict(tool.parameters)
        self.layouts = list(self._alternatives([self.root]))
        """The schemas of the whole object, once for each branch of its unions."""

    def keys(self, layouts: Sequence[list[Schema]]) -> list[str]:
        parts = [part for layout in layouts for part in layout]
        lists = [part.get(keyword, ()) for part in parts for keyword in ("properties", "required")]
        return list(dict.fromkeys(key for keys in lists for key in keys))

    def branches(self, schemas: Sequence[object]) -> list[Branch]:
        return [(kind, parts) for parts in self._alternatives(schemas) for kind in kinds_of(parts)]

    def _alternatives(self, schemas: Sequence[object]) -> Iterator[list[Schema]]:
        try:
            for count, parts in enumerate(alternatives(self.root, schemas)):
                if count == _MOST_BRANCHES:
                    raise TooComplexError("it has too many alternatives.")
                yield parts
        except TooComplexError as cause:
            raise self.unenforceable(cause) from None

    def unenforceable(self, cause: object) -> BadRequestError:
        problem = f"The schema of {self.name} cannot be enforced in this model's tool format"
        return BadRequestError(f"{problem}: {cause}", "tools")


def text_limits(branch: Branch) -> dict[str, Any] | None:
    """What a string must fit, or None unless the branch is one that can stand without quotes."""
    kind, parts = branch
    return string_limits(scalar_schema(kind, parts)) if kind == "string" else None


def string_limits(schema: Schema | None) -> dict[str, Any] | None:
    limits = {key: value for key, value in (schema or {}).items() if key != "type"}
    is_spelled = "pattern" not in limits or search_terminal(limits["pattern"]) is not None
    return limits if is_spelled and not limits.keys() & _QUOTED_KEYWORDS else None
