"""Ollama's settings of a model as the keys of an entry, and the way back.

They come from a Modelfile, from the body of `/api/create`, or from Ollama's store.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.schema import ModelEntry
from tokenmill.config.suggestions import nearest
from tokenmill.contracts.errors import BadRequestError
from tokenmill.loading.own_template import is_jinja_template

Fields = dict[str, Any]
"""Some keys of an entry in a model file, as plain JSON."""

_SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop"),
    *("repeat_last_n", "presence_penalty", "frequency_penalty"),
)
# Where each parameter lies in an entry.
PARAMETERS = {
    **{name: f"defaults.{name}" for name in _SAME_NAMES},
    "num_predict": "defaults.max_tokens",
    "repeat_penalty": "defaults.repetition_penalty",
    "num_ctx": "engine.max_single_sequence_length",
    "num_batch": "engine.prefill_chunk_size",
    "draft_num_predict": "engine.spec_draft_length",
    "num_thread": "threads",
}
# Ollama itself has retired all but the first four.
_WITHOUT_EFFECT = (
    *("num_keep", "num_gpu", "main_gpu", "use_mmap", "use_mlock", "numa", "low_vram", "f16_kv"),
    *("logits_all", "vocab_only", "penalize_newline", "tfs_z", "num_gqa"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "rope_frequency_base", "rope_frequency_scale"),
)
# These are ours. A Modelfile has no other way to set them.
_OWN_PARAMETERS = {
    "reasoning_effort": "reasoning_effort",
    "thinking_token_budget": "defaults.thinking_token_budget",
    "min_tokens": "defaults.min_tokens",
}
_PLACES = PARAMETERS | _OWN_PARAMETERS

_INTEGERS = ("num_ctx", "num_predict", "repeat_last_n", "seed", "top_k")
# Beyond these bounds llama.cpp's sampler does the same as at them.
_BOUNDS = {
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (1e-30, 1),
}
# Values below these switch the option off.
_LEAST_WITH_EFFECT = {"num_ctx": 1, "num_predict": 1, "seed": 0, "num_thread": 1, "num_batch": 1}

_GO_TEMPLATE = (
    "The template is in Go's language, which is not run. Chats use the Jinja template in the "
    "model's files. To replace that one, give a Jinja template."
)


@dataclass
class Settings:
    fields: Fields = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """A sentence for each thing that has no effect here. The user should see them."""


def settings_from_ollama(
    *,
    system: object = None,
    parameters: Mapping[str, Any] | None = None,
    messages: object = None,
    template: str | None = None,
    license: str | Sequence[str] | None = None,
) -> Settings:
    """Raises BadRequestError for a value that cannot be used. No argument can name a file.

    A parameter that is switched off, such as a `num_predict` of -1, becomes None, so that it
    also undoes an inherited value.
    """
    settings = Settings()
    if isinstance(license, list | tuple):
        license = "\n".join(license)
    if isinstance(messages, list):
        messages = [_role_and_content(message) for message in messages]
    texts = {"system": system, "messages": messages, "license": license}
    settings.fields |= {key: value for key, value in texts.items() if value}
    if template and is_jinja_template(template):
        settings.fields["chat_template"] = template
    elif template:
        settings.notes.append(_GO_TEMPLATE)

    effective = effective_options(parameters)
    for name, value in (parameters or {}).items():
        if name in _PLACES and value is not None:
            _put(settings.fields, _PLACES[name], effective.get(name))
        elif name == "num_gpu" and value == 0:
            settings.fields["device"] = "cpu"
        elif name == "num_gpu" and value is not None:  # In Ollama, -1 lets the server choose.
            _put(settings.fields, "engine.gpu_layers", None if value == -1 else value)
        elif value is not None:
            problem = unknown_parameter(name)
            settings.notes.append(problem or f"The parameter {name} has no effect here.")
    if "num_ctx" in effective:  # Models in Ollama's own library ask for more than they have.
        settings.fields["engine"]["clamp_sequence_length"] = True
    _check(settings.fields)
    return settings


def unknown_parameter(name: str) -> str | None:
    """The message for a name that is no parameter."""
    if name in _PLACES or name in _WITHOUT_EFFECT:
        return None
    ollamas_names = {place.rpartition(".")[2]: theirs for theirs, place in PARAMETERS.items()}
    meant = ollamas_names.get(name) or nearest(name, [*_PLACES, *_WITHOUT_EFFECT])
    hint = f"The nearest is {meant}" if meant else f"The parameters are {', '.join(_PLACES)}"
    return f"The parameter {name!r} is unknown. {hint}."


def settings_over(inherited: Mapping[str, Any], own: Mapping[str, Any]) -> Fields:
    """The fields of a model that is made from another. As in Ollama, a list is replaced whole."""
    fields = {**inherited, **own}
    for section in inherited.keys() & own.keys() & {"defaults", "engine"}:
        fields[section] = {**inherited[section], **own[section]}
    return fields


def ollama_parameters(entry: ModelEntry) -> list[tuple[str, Any]]:
    """The entry's parameters under Ollama's names, with one pair for each stop string."""
    sections = {"": vars(entry), "defaults": entry.defaults, "engine": vars(entry.engine)}
    pairs = []
    for name, place in _PLACES.items():
        section, _, key = place.rpartition(".")
        value = sections[section].get(key)
        if value is None or (name == "draft_num_predict" and value == 0):
            continue
        pairs += [(name, one) for one in (value if isinstance(value, list) else [value])]
    return pairs


def shown_settings(entry: ModelEntry) -> dict[str, Any]:
    """The fields `system`, `parameters`, `messages` and `license` of `/api/show`, where set."""
    lines = [
        f"{name:<30} {json.dumps(value, ensure_ascii=False)}"
        for name, value in ollama_parameters(entry)
    ]
    shown = {
        "system": entry.system,
        "parameters": "\n".join(lines),
        "messages": [message.model_dump() for message in entry.messages],
        "license": entry.license,
    }
    return {name: value for name, value in shown.items() if value}


def effective_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Special values as what they mean. A wrong type stays, for validation to refuse."""
    fields = {name: value for name, value in (options or {}).items() if value is not None}
    for name, value in list(fields.items()):
        if type(value) is not int and not (type(value) is float and math.isfinite(value)):
            continue
        if name in _INTEGERS:
            fields[name] = value = int(value)
        if name in _BOUNDS:
            lowest, highest = _BOUNDS[name]
            fields[name] = min(max(value, lowest), highest)
        if value < _LEAST_WITH_EFFECT.get(name, -math.inf):
            del fields[name]
    if isinstance(stops := fields.get("stop"), list):
        fields["stop"] = [stop for stop in stops if stop != ""]
    return fields


def _role_and_content(message: object) -> object:
    """Go's client writes the members that a message lacks as null."""
    if not isinstance(message, dict):
        return message
    return {"content": ""} | {key: value for key, value in message.items() if value}


def _put(fields: Fields, place: str, value: object) -> None:
    section, _, key = place.rpartition(".")
    (fields.setdefault(section, {}) if section else fields)[key] = value


def _check(fields: Fields) -> None:
    def fail(steps: Sequence[int | str], problem: str) -> BadRequestError:
        path = tuple(steps)
        for name, place in _PLACES.items():
            if place in (".".join(map(str, steps[:2])), steps and steps[0]):
                path = ("parameters", name)
        return BadRequestError.at(path, f": {problem.partition(': ')[2]}")

    parse(ModelEntry, {"model": "any", **fields}, fail)
