"""Makes a JSON schema ready for llguidance, or says where it cannot be enforced."""

import json
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.grammar.schema_faults import compile_error, locate_fault
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema, walk
from tokenmill.text.tokenizer import repair

logger = logging.getLogger(__name__)

# One fixed layout leaves a model no whitespace to get lost in, and makes more tokens forced.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# Schema generators write these. They rule nothing out, but llguidance would refuse them.
_VACUOUS = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
_KEPT_SCHEMAS = 256


def prepare_schema(schema: Mapping[str, Any], param: str, strict: bool = True) -> Schema:
    """Unless it is `strict`, a schema that cannot be enforced whole is enforced in part."""
    try:
        source = repair(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BadRequestError(f"{param} is not valid JSON: {error}.", param) from None
    prepared, fault = _prepare(source)
    if fault is None:
        return prepared
    if strict:
        raise BadRequestError(f"{param} cannot be enforced: {fault}", param)
    logger.warning("%s is not strict, and is enforced only in part: %s", param, fault)
    lenient = prepared | {OPTIONS_KEY: _LAYOUT | _LENIENT}
    return {"type": "object", OPTIONS_KEY: _LAYOUT} if compile_error(lenient) else lenient


@lru_cache(_KEPT_SCHEMAS)
def _prepare(source: str) -> tuple[Schema, str | None]:
    schema: Schema = json.loads(source)
    for _, node in walk(schema):
        node.pop(OPTIONS_KEY, None)  # It could switch enforcement off.
        for keyword, values in _VACUOUS.items():
            if keyword in node and node[keyword] in values:
                del node[keyword]
    _close_objects(schema)
    schema[OPTIONS_KEY] = _LAYOUT
    error = compile_error(schema)
    return schema, None if error is None else locate_fault(schema, error)


def _close_objects(schema: Schema) -> None:
    """Keep a model to the properties that are listed, unless the schema speaks of others."""
    nodes = [node for _, node in walk(schema)]
    if any(map(_combines_objects, nodes)):
        return
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list):
            continue
        needs_others = "minProperties" in node or any(str(name) not in listed for name in required)
        if not needs_others and "patternProperties" not in node:
            node.setdefault("additionalProperties", False)


def _combines_objects(node: Schema) -> bool:
    """Where several schemas describe one object, closing one would shut the others out."""
    if node.keys() & {"allOf", "oneOf"}:
        return True
    describes_object = node.keys() & {"properties", "required", "minProperties"}
    return bool(describes_object and node.keys() & {"$ref", "anyOf", "enum", "const"})
