"""The Lark source for each kind of constrained answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.grammar.lark import Lark, either, literal
from tokenmill.text.grammar.library import explain
from tokenmill.text.grammar.schema import prepare_schema
from tokenmill.text.tokenizer import repair


def from_schema(schema: Mapping[str, Any], param: str) -> str:
    lark = Lark({})
    return lark.source(lark.json(prepare_schema(schema, param)))


def from_regex(pattern: str) -> str:
    return Lark({}).source(f"/{regex_to_lark(repair(pattern), 'd')}/" if pattern else '""')


def from_choices(choices: Sequence[str]) -> str:
    return Lark({}).source(either(literal(repair(choice)) for choice in choices))


def from_ebnf(grammar: str, param: str) -> str:
    """`grammar` is llama.cpp's GBNF, or Lark."""
    text = repair(grammar).removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        return any_to_lark(text)
    except Exception as error:  # The converter raises nothing more specific.
        reason = explain(str(error)) or type(error).__name__
        raise BadRequestError(f"{param} is not a valid grammar: {reason}", param) from None
