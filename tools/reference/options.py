"""The blocks of options.md, from the options' JSON schemas and the declared variables."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter

from tokenmill.api.openai import audio, schema
from tokenmill.catalog.schema import CLUSTER_KEYS, json_schema
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.config.option import options_of
from tokenmill.system import variables
from tools.reference.markdown import code, number, paragraph, split_default, table, with_range

Schema = Mapping[str, Any]

_COLUMNS = ("Value", "Default", "Meaning")
_KINDS = {"string": "text", "array": "list"}
_UNLIMITED = 2**31 - 1
"""A bound this large only keeps a number within a machine word."""
_REQUESTS = {
    "embeddings": schema.EmbeddingBody,
    "rerank": schema.RerankBody,
    "classify": schema.ClassifyBody,
    "encode": schema.EncodeBody,
    "audio": audio.AudioBody,
}
_FILE_SECTIONS = ("Autoscaling", "PrefillPool", "OpeningMessage", "Prediction")


def blocks() -> dict[str, str]:
    file = json_schema()
    sections = file["$defs"]
    entry = sections["ModelEntry"]
    own_keys = entry["properties"].keys() - options_of(ModelOptions).keys() - set(CLUSTER_KEYS)
    defaults = ", ".join(map(code, sections["ServedDefaults"]["properties"]))
    generation = schema.RequestOptions.__annotations__.keys()
    chat, completion = schema.ChatBody, schema.CompletionBody
    return {
        "ModelOptions": _with_flags(ModelOptions, entry),
        "EngineConfig": _with_flags(EngineConfig, sections["EngineConfig"]),
        "generation": _request(schema.RequestOptions, generation),
        "chat": _request(chat, chat.__annotations__.keys() - generation),
        "completions": _request(completion, completion.__annotations__.keys() - generation),
        **{name: _request(body, body.__annotations__) for name, body in _REQUESTS.items()},
        "ModelFile": _keys(file, file["properties"]),
        "ModelEntry": _keys(entry, own_keys),
        "cluster keys": _keys(entry, CLUSTER_KEYS),
        "ServedDefaults": paragraph(f"`defaults` takes these keys: {defaults}."),
        **{name: _keys(sections[name], sections[name]["properties"]) for name in _FILE_SECTIONS},
        "variables": table(("Variable", "Default", "Meaning"), _variables()),
    }


def _with_flags(kind: type, section: Schema) -> str:
    rows = [
        (code(name), ", ".join(map(code, declared.flags)), *_cells(section, name))
        for name, declared in options_of(kind).items()
    ]
    return table(("Option", "Flag", *_COLUMNS), rows)


def _request(body: type, wanted: Container[str]) -> str:
    section = TypeAdapter(body).json_schema()
    return _keys(section, wanted, "Option")


def _keys(section: Schema, wanted: Container[str], heading: str = "Key") -> str:
    """Required keys come first."""
    names = [name for name in section["properties"] if name in wanted]
    names.sort(key=lambda name: name not in section.get("required", ()))
    return table((heading, *_COLUMNS), [(code(name), *_cells(section, name)) for name in names])


def _cells(section: Schema, name: str) -> tuple[str, str, str]:
    field = section["properties"][name]
    forms = list(_forms(field))
    described = [form["description"] for form in (field, *forms) if "description" in form]
    if not described:
        raise ValueError(f"{name} of {section['title']} has no description.")
    meaning, default = split_default(described[0])
    if name in section.get("required", ()):
        default = "required"
    values = dict.fromkeys(map(_value, forms))
    return " or ".join(values), default or _default(field.get("default")), meaning


def _forms(field: Schema) -> Iterator[Schema]:
    """The members of a union. Null is left out, since it always means the default."""
    members = field.get("anyOf") or field.get("oneOf")
    if members:
        for member in members:
            yield from _forms(member)
    elif field.get("type") != "null":
        yield field


def _value(form: Schema) -> str:
    if "enum" in form or "const" in form:
        return ", ".join(code(str(value)) for value in form.get("enum") or [form["const"]])
    kind = form.get("type", "object")
    if kind not in ("integer", "number"):
        return str(_KINDS.get(kind, kind))
    low, high = (
        None if bound is None or abs(bound) >= _UNLIMITED else bound
        for bound in (form.get("minimum", form.get("exclusiveMinimum")), form.get("maximum"))
    )
    return with_range(kind, low, high, above="exclusiveMinimum" in form)


def _default(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return number(value)
    return str(value) if value else ""


def _variables() -> Iterator[tuple[str, str, str]]:
    for variable in vars(variables).values():
        if isinstance(variable, variables.Variable):
            meaning, default = split_default(variable.help)
            if variable.alias:
                meaning += f" If it is not set, {code(variable.alias)} is read."
            yield code(variable.name), default or "", meaning
