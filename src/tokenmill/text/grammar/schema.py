"""Makes a JSON schema ready for llguidance, or says where it cannot be enforced."""

import json
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tokenmill.contracts.errors import BadRequestError, FieldPath, path_text
from tokenmill.system.logs import escape_record
from tokenmill.text.grammar.schema_faults import Fault, find_fault
from tokenmill.text.grammar.schema_loosening import loosen
from tokenmill.text.grammar.schema_rewrites import closable_objects, narrow_bounds, simplify
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema, reachable
from tokenmill.text.tokenizer import repair

logger = logging.getLogger(__name__)
logger.addFilter(escape_record)  # It quotes schemas, also into the log of a program that embeds us.

_OPTIONS = {
    # One fixed layout leaves a model no whitespace to get lost in, and makes more tokens forced.
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
}
# With \u, a listed property could be spelled so that it passes for an additional one.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_BARE = {"type", "properties", "required", "title", "description", "$schema"}
_KEPT_SCHEMAS = 256


def prepare_schema(
    schema: Mapping[str, Any], path: FieldPath, strict: bool = True, remedy: str | None = None
) -> Schema:
    """The schema as llguidance takes it. `path` is its field, for errors.

    Unless it is `strict`, what cannot be enforced is loosened, with a warning.
    `remedy` ends the message about a keyword that could have been loosened.
    """
    try:
        source = repair(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BadRequestError.at(path, f" is not valid JSON: {error}.") from None
    try:
        prepared, unreported, fault = _prepare(source, strict)
    except TimeoutError:
        problem = " cannot be enforced: the search for its faults takes too long."
        raise BadRequestError.at(path, problem) from None
    if fault is not None:
        cause = str(fault)
        if remedy is not None and fault.keyword is not None:
            cause = f"{cause.rstrip('.')}. {remedy}"
        raise BadRequestError.at(path, f" cannot be enforced: {cause}")
    faults, unreported[:] = list(unreported), []  # An agent sends the same schema with each turn.
    for fault in faults:
        logger.warning("%s is not strict, and is enforced only in part: %s", path_text(path), fault)
    return prepared


def prepare_parameters(schema: Mapping[str, Any] | None, path: FieldPath, strict: bool) -> Schema:
    """The same for a tool, whose arguments are an object. One that lists none takes none."""
    whole = {"type": "object", **(schema or {"properties": {}})}
    if whole["type"] != "object":
        raise BadRequestError.at(path, ": at #, keyword 'type': it must be object.")
    if whole.get("properties") == {} and not whole.get("required") and whole.keys() <= _BARE:
        whole["additionalProperties"] = False
    remedy = 'Without "strict": true, the rest of the schema is enforced.'
    return prepare_schema(whole, path, strict, remedy)


@lru_cache(_KEPT_SCHEMAS)
def _prepare(source: str, strict: bool) -> tuple[Schema, list[Fault], Fault | None]:
    schema: Schema = json.loads(source)
    for node in reachable(schema, schema):
        node.pop(OPTIONS_KEY, None)  # It could switch enforcement off.
        simplify(node, schema)
        if strict:
            narrow_bounds(node)
    has_control_characters = "\\u00" in source
    schema[OPTIONS_KEY] = _OPTIONS if has_control_characters else _OPTIONS | _SHORT_ESCAPES
    closable = closable_objects(schema)  # Before loosening drops keywords such as propertyNames.
    if strict and (fault := find_fault(schema)) is not None:
        return schema, [], fault
    loosened = [] if strict else loosen(schema)
    # Last, since the branches of a oneOf must exclude each other as they were written.
    for node in closable:
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    return schema, loosened, None
