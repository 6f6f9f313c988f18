"""The Lark source for each kind of constrained answer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.text.grammar import gbnf
from tokenmill.text.grammar.lark import Lark, either, literal
from tokenmill.text.grammar.schema import prepare_schema
from tokenmill.text.tokenizer import repair

# The indent excludes line breaks, or each line of a run of blank ones would scan all the rest.
_LARK = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:(?!:=))", re.MULTILINE)


def from_schema(schema: Mapping[str, Any], path: FieldPath, strict: bool) -> str:
    lark = Lark({})
    return lark.source(lark.json(prepare_schema(schema, path, strict)))


def from_regex(pattern: str) -> str:
    return Lark({}).source(f"/{regex_to_lark(repair(pattern), 'd')}/" if pattern else '""')


def from_choices(choices: Sequence[str]) -> str:
    return Lark({}).source(either(literal(repair(choice)) for choice in choices))


def from_ebnf(grammar: str, path: FieldPath) -> str:
    """The Lark source for a grammar in llama.cpp's GBNF, or in Lark itself."""
    text = repair(grammar).removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        return text if _LARK.search(text) else gbnf.to_lark(text)
    except ValueError as error:
        raise BadRequestError.at(path, f" is not a valid grammar: {error}.") from None
