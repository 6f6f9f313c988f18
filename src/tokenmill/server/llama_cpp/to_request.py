"""From llama.cpp's bodies to our requests."""

import secrets
from collections.abc import Mapping
from typing import Any, cast

from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.frontend.request import (
    Completions,
    Grammar,
    JsonSchema,
    OutputFormat,
    Request,
    Truncation,
    new_request_id,
    options_in,
)
from tokenmill.server.bodies import Json, split_known
from tokenmill.server.foreign_fields import UNSUPPORTED, drop_unset, refuse_unsupported, rename
from tokenmill.server.llama_cpp.schema import (
    GenerationBody,
    InfillBody,
    LlamaCppCompletionBody,
    Pieces,
)
from tokenmill.text.infill import SourceFile

OWN_NAMES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_ALIASES = {"max_completion_tokens": "n_predict", "n": "n_cmpl", "logprobs": "n_probs"}
# With the values that switch them off.
_UNSUPPORTED = UNSUPPORTED | {
    "adaptive_target": -1,
    "dynatemp_range": 0,
    "grammar_lazy": False,
    "image_data": [],
    "post_sampling_probs": False,
    "top_n_sigma": -1,
}
# A filter that `samplers` leaves out gets these values.
_WITHOUT_SAMPLER: dict[str, Json] = {
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "typ_p": {"typical_p": 1},
    "penalties": {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
}
_OTHER_SAMPLERS = {"temperature", "dry", "typical_p", "xtc", "top_n_sigma"}
_SAMPLER_LETTERS = {
    "k": "top_k",
    "p": "top_p",
    "m": "min_p",
    "y": "typ_p",
    "e": "penalties",
    "i": "infill",
}
_RANDOM_SEED = 2**32 - 1
_PENALIZED_TOKENS = 64


def known_fields(given: Mapping[str, Any], kind: type) -> tuple[Json, list[str]]:
    """The fields for a body of this `kind`, and the names of those without effect."""
    fields = dict(given)
    drop_unset(fields)
    rename(fields, _ALIASES)
    if fields.get("seed") == _RANDOM_SEED:
        del fields["seed"]
    if fields.get("top_n_sigma") == 0:
        del fields["top_n_sigma"]
    for name in ("temperature", "top_k"):
        if isinstance(value := fields.get(name), int | float) and value < 0:
            fields[name] = 0
    if isinstance(letters := fields.get("samplers"), str):
        fields["samplers"] = [_SAMPLER_LETTERS[one] for one in letters if one in _SAMPLER_LETTERS]
    refuse_unsupported(fields, _UNSUPPORTED)
    return split_known(fields, kind.__annotations__)


def unknown_samplers(body: GenerationBody) -> list[str]:
    known = {*_WITHOUT_SAMPLER, *_OTHER_SAMPLERS}
    return [f"samplers.{name}" for name in body.get("samplers") or () if name not in known]


def prompts_of(body: LlamaCppCompletionBody) -> list[str | Pieces]:
    """A list is one prompt if it holds a token id, and otherwise several."""
    given: Any = body["prompt"]
    is_several = isinstance(given, list) and not any(isinstance(one, int) for one in given)
    prompts = given if is_several else [given]
    if not prompts:
        raise BadRequestError.at("prompt", " must not be empty.")
    return [one["prompt_string"] if isinstance(one, dict) else one for one in prompts]


def infill_input(body: InfillBody) -> Completions:
    files = [
        SourceFile(one.get("filename") or "tmp", one["text"])
        for one in body.get("input_extra") or ()
    ]
    prefix = body["input_prefix"] + (body.get("prompt") or "")
    return Completions([prefix], suffix=body["input_suffix"], files=files)


def to_request(body: GenerationBody, given: Completions) -> Request:
    fields = cast(Json, dict(body))
    rename(fields, OWN_NAMES)
    if (samplers := body.get("samplers")) is not None:
        named = {"typ_p" if name == "typical_p" else name for name in samplers}
        for name in _WITHOUT_SAMPLER.keys() - named:
            fields |= _WITHOUT_SAMPLER[name]
    if any(fields.get(name, off) != off for name, off in _WITHOUT_SAMPLER["penalties"].items()):
        fields.setdefault("repeat_last_n", _PENALIZED_TOKENS)
    n = body.get("n_cmpl") or 1
    # Only scored tokens carry their ids, and let each of several choices be counted.
    needs_tokens = body.get("return_tokens") or body.get("n_indent") or n * len(given.prompts) > 1
    is_cached = body.get("cache_prompt") is not False
    return Request(
        given,
        options_in(fields),
        format=_format(body),
        n=n,
        logprobs=body.get("n_probs") or (0 if needs_tokens else None),
        cache_salt=(body.get("cache_salt") or "") if is_cached else secrets.token_hex(16),
        id=new_request_id("cmpl"),
        truncation=Truncation() if given.fills_in_middle else None,
    )


def field_name(body: Mapping[str, Any], path: FieldPath) -> FieldPath:
    match path:
        case ("prompts", *_):
            return ("input_prefix" if "input_prefix" in body else "prompt",)
        case ("suffix",):
            return ("input_suffix",)
        case ("logprobs",):
            return ("n_probs",)
        case ("format", *rest):
            return ("grammar",) if "grammar" in body else ("json_schema", *rest[1:])
    theirs: dict[FieldPath, FieldPath]
    theirs = {(own,): (name,) for name, own in OWN_NAMES.items() if name in body}
    return theirs.get(path, path)


def _format(body: GenerationBody) -> OutputFormat | None:
    grammar, schema = body.get("grammar"), body.get("json_schema")
    if grammar is not None and schema is not None:
        raise BadRequestError("Give only one of grammar and json_schema.", "grammar")
    if grammar is not None:
        return Grammar(grammar)
    return None if schema is None else JsonSchema(schema)
