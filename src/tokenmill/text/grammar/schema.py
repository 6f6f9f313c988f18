"""Makes a JSON schema ready for llguidance, or says where it cannot be enforced."""

import json
import logging
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.grammar.schema_faults import Fault, find_fault, without
from tokenmill.text.grammar.schema_rewrites import close_objects, simplify
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema, reachable
from tokenmill.text.tokenizer import repair

logger = logging.getLogger(__name__)

_OPTIONS = {
    # One fixed layout leaves a model no whitespace to get lost in, and makes more tokens forced.
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
}
# With \u, a listed property could be spelled so that it passes for an additional one.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_KEPT_SCHEMAS = 256
_DROPPING_SECONDS = 10


def prepare_schema(schema: Mapping[str, Any], param: str, strict: bool = True) -> Schema:
    """Unless it is `strict`, the keywords that cannot be enforced are dropped, with a warning."""
    try:
        source = repair(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BadRequestError(f"{param} is not valid JSON: {error}.", param) from None
    prepared, unreported, fault = _prepare(source, strict)
    if fault is not None:
        can_be_dropped = strict and fault.keyword is not None
        raise SchemaError(f"{param} cannot be enforced: {fault}", param, can_be_dropped)
    faults, unreported[:] = list(unreported), []  # An agent sends the same schema with each turn.
    for fault in faults:
        logger.warning("%s is not strict, and is enforced only in part: %s", param, fault)
    return prepared


class SchemaError(BadRequestError):
    def __init__(self, message: str, param: str, can_be_dropped: bool = False) -> None:
        super().__init__(message, param)
        self.can_be_dropped = can_be_dropped


@lru_cache(_KEPT_SCHEMAS)
def _prepare(source: str, strict: bool) -> tuple[Schema, list[Fault], Fault | None]:
    schema: Schema = json.loads(source)
    for node in reachable(schema, schema):
        node.pop(OPTIONS_KEY, None)  # It could switch enforcement off.
        simplify(node, schema)
    has_control_characters = "\\u00" in source
    schema[OPTIONS_KEY] = _OPTIONS if has_control_characters else _OPTIONS | _SHORT_ESCAPES
    dropped: list[Fault] = []
    deadline = time.monotonic() + _DROPPING_SECONDS
    while (fault := find_fault(schema)) is not None:
        if strict or fault.keyword is None or time.monotonic() > deadline:
            return schema, dropped, fault
        schema = without(schema, {(fault.path, fault.keyword)})
        dropped.append(fault)
    # Last, since the branches of a oneOf must exclude each other as they were written.
    close_objects(schema)
    return schema, dropped, None
