"""Brings the fields that clients of other servers send into the engine's options."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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
    "length_penalty": 1,
    "logits_processors": [],
    "lora": [],
    "mirostat": 0,
    "modalities": ["text"],
    "skip_special_tokens": True,
    "tfs_z": 1,
    "top_a": 0,
    "truncate_prompt_tokens": None,
    "typical_p": 1,
    "use_beam_search": False,
    "web_search_options": None,
    "xtc_probability": 0,
}
_RENAMED = {"repeat_penalty": "repetition_penalty", "n_predict": "max_tokens"}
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


def to_arguments(body: Mapping[str, Any], kind: type) -> tuple[Json, list[str]]:
    """The arguments for a request of this `kind`, and the names of the fields without effect."""
    fields = dict(body)
    refuse_unsupported(fields, UNSUPPORTED)
    refuse_unsupported(fields, {"add_generation_prompt": not fields.get("continue_final_message")})
    if fields.get("n_predict") == -1:  # llama.cpp's "no limit".
        del fields["n_predict"]
    rename(fields, _RENAMED)
    _gather_format(fields)
    debug = fields.pop("debug_config", None)
    arguments, ignored = split_known(fields, kind.__annotations__.keys() - {"extra_body"})
    if debug is not None:
        arguments["extra_body"] = {"debug_config": debug}
    if isinstance(stream_options := arguments.get("stream_options"), dict):
        arguments["stream_options"], others = split_known(stream_options, ["include_usage"])
        ignored += [f"stream_options.{name}" for name in others]
    return arguments, ignored


def rename(fields: Json, own_names: Mapping[str, str]) -> None:
    for foreign, own in own_names.items():
        if foreign in fields and fields.setdefault(own, fields[foreign]) != fields.pop(foreign):
            raise BadRequestError(f"{foreign} contradicts {own}.", foreign)


def refuse_chat_fields(fields: Json, chat: type, own: type) -> None:
    """For another kind of request: what shapes a chat's result must not pass as unknown."""
    refuse_unsupported(fields, UNSUPPORTED | {"add_generation_prompt": True})
    shaping = {*chat.__annotations__, *_RENAMED, *_FORMAT_FIELDS, "structured_outputs"}
    for name in fields:
        if name in shaping - own.__annotations__.keys() - {"request_id", "stream_options"}:
            raise BadRequestError(f"{name} belongs to chat completions, not to this route.", name)


def refuse_unsupported(fields: Json, off_values: Mapping[str, object]) -> None:
    for name, off in off_values.items():
        if fields.pop(name, off) != off:
            raise BadRequestError(f"{name} is not supported.", name)


@contextmanager
def in_own_terms(own_names: Mapping[str, str]) -> Iterator[None]:
    """Make an error about a chat's field name the client's, by the first pattern that fits."""
    try:
        yield
    except BadRequestError as error:
        for pattern, own in own_names.items():
            if match := re.match(pattern, error.param or ""):
                error.param = str(error.param).replace(match[0], own, 1)
                error.args = (str(error).replace(match[0], own, 1),)
                break
        raise


def _gather_format(fields: Json) -> None:
    wishes = {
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
            wishes[name] = _FORMATS[kind](value)
        elif value:
            raise BadRequestError(f"{name} is not supported.", name)
    if fields.get("response_format", {"type": "text"}) != {"type": "text"}:
        wishes["response_format"] = fields["response_format"]
    if len(wishes) > 1:
        raise BadRequestError(f"Give only one of {' and '.join(wishes)}.", next(iter(wishes)))
    for format in wishes.values():
        fields["response_format"] = format
