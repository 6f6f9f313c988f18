"""The fields that clients of other servers send: read as ours, or refused."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.api.openai.schema import ChatBody, without_debug_config
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json, split_known

# Each would change the result, so it is refused unless it has the value that switches it off.
UNSUPPORTED: dict[str, object] = {
    "allowed_token_ids": [],
    "audio": None,
    "bad_words": [],
    "best_of": 1,
    "chat_template": None,
    "documents": [],
    "dry_multiplier": 0,
    "function_call": "none",
    "functions": [],
    "include_stop_str_in_output": False,
    "logits_processors": [],
    "lora": [],
    "mirostat": 0,
    "modalities": ["text"],
    "skip_special_tokens": True,
    "tfs_z": 1,
    "top_a": 0,
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
    "web_search_options": None,
    "xtc_probability": 0,
}
_RENAMED = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "reasoning_budget_tokens": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
}
# What llama.cpp's clients send for a field that they leave unset.
_UNSET: dict[str, object] = {
    "grammar": "",
    "max_completion_tokens": -1,
    "max_output_tokens": -1,
    "max_tokens": -1,
    "n_predict": -1,
    "response_format": {},
    "seed": -1,
    "stop": "",
}
_HARMLESS = {"include_reasoning", "request_id", "stream_options", "user"}
_FOR_STREAMS = {"stream_options"}
_FORMATS: dict[str, Callable[[Any], Json]] = {
    "json": lambda schema: {"type": "json_object", "schema": schema},
    "json_object": lambda wanted: {"type": "json_object" if wanted else "text"},
    "regex": lambda regex: {"type": "regex", "regex": regex},
    "choice": lambda choice: {"type": "choice", "choice": choice},
    "grammar": lambda grammar: {"type": "grammar", "grammar": grammar},
}
_FORMAT_FIELDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "grammar": "grammar",
    "ebnf": "grammar",
}


def own_fields(body: Mapping[str, Any], kind: type) -> tuple[Json, list[str]]:
    """The fields for a body of this `kind`, and the names of those without effect."""
    fields = without_debug_config(body)
    drop_unset(fields)
    rename(fields, _RENAMED)
    if fields.get("use_beam_search") is True:  # vLLM searches as many beams as it returns.
        del fields["use_beam_search"]
        fields.setdefault("num_beams", fields.get("n", 1))
    if fields.get("best_of") == fields.get("n", 1):  # Every candidate is returned.
        del fields["best_of"]
    if "messages" in kind.__annotations__:
        refuse_unsupported(fields, {"add_special_tokens": False})
        _gather_template_variables(fields)
    refuse_unsupported(fields, _unsupported_in(kind) | {"add_generation_prompt": True})
    _gather_format(fields)
    names = kind.__annotations__.keys() - {"extra_body"}
    known, ignored = split_known(fields, names if fields.get("stream") else names - _FOR_STREAMS)
    if isinstance(stream_options := known.get("stream_options"), dict):
        known["stream_options"], others = split_known(stream_options, ["include_usage"])
        ignored += [f"stream_options.{name}" for name in others]
    return known, ignored


def drop_unset(fields: Json) -> None:
    for name, unset in _UNSET.items():
        if fields.get(name) == unset:
            del fields[name]
    if isinstance(stops := fields.get("stop"), list):
        fields["stop"] = [stop for stop in stops if stop != ""]


def _unsupported_in(kind: type) -> dict[str, object]:
    return {name: off for name, off in UNSUPPORTED.items() if name not in kind.__annotations__}


def _gather_template_variables(fields: Json) -> None:
    """vLLM hands these two fields to the chat template."""
    variables: Json = {}
    if fields.get("continue_final_message"):
        refuse_unsupported(fields, {"add_generation_prompt": False})
    elif fields.get("add_generation_prompt") is False:
        variables["add_generation_prompt"] = fields.pop("add_generation_prompt")
    if fields.get("documents"):
        variables["documents"] = fields.pop("documents")
    if variables and isinstance(given := fields.get("chat_template_kwargs", {}), dict):
        fields["chat_template_kwargs"] = variables | given


def _with_named_schema(format: Json) -> Json:
    """llama.cpp takes the schema beside the type, and no schema for any object."""
    named = format.get("json_schema")
    if named is None:
        named = {name: value for name, value in format.items() if name != "type"}
        format = {"type": "json_schema"}
    if not isinstance(named, dict):
        return format
    return format | {"json_schema": {"schema": {"type": "object"}} | named}


def rename(fields: Json, own_names: Mapping[str, str]) -> None:
    for foreign, own in own_names.items():
        if foreign in fields and fields.setdefault(own, fields[foreign]) != fields.pop(foreign):
            raise BadRequestError.at(foreign, f" contradicts {own}.")


def refuse_chat_fields(fields: Json, own: type) -> None:
    """Refuse the fields that shape a chat completion's result and that the body `own` lacks."""
    drop_unset(fields)
    refuse_unsupported(fields, _unsupported_in(own) | {"add_generation_prompt": True})
    shaping = {*ChatBody.__annotations__, *_RENAMED, *_FORMAT_FIELDS, "structured_outputs"}
    for name in fields:
        if name in shaping - own.__annotations__.keys() - _HARMLESS:
            raise BadRequestError.at(name, " belongs to chat completions, not to this route.")


def refuse_unsupported(fields: Json, off_values: Mapping[str, object]) -> None:
    for name, off in off_values.items():
        if fields.pop(name, off) != off:
            raise BadRequestError.at(name, " is not supported.")


def _gather_format(fields: Json) -> None:
    """Make `response_format` of the one field that constrains the reply."""
    formats = {
        name: _FORMATS[kind](fields.pop(name))
        for name, kind in _FORMAT_FIELDS.items()
        if name in fields
    }
    nested = fields.pop("structured_outputs", {})
    if not isinstance(nested, dict):
        raise BadRequestError("structured_outputs must be an object.", "structured_outputs")
    for kind, value in nested.items():
        name = f"structured_outputs.{kind}"
        if kind in _FORMATS and value is not None:
            formats[name] = _FORMATS[kind](value)
        elif value:
            raise BadRequestError.at(name, " is not supported.")
    match fields.get("response_format", {"type": "text"}):
        case {"type": "text"}:
            pass
        case {"type": "json_schema"} as given:
            formats["response_format"] = _with_named_schema(dict(given))
        case given:
            formats["response_format"] = given
    if len(formats) > 1:
        raise BadRequestError(f"Give only one of {' and '.join(formats)}.", next(iter(formats)))
    for format in formats.values():
        fields["response_format"] = format
