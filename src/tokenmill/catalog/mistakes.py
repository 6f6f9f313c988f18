"""Explains what is wrong in a model file or in one entry."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tokenmill.catalog.document import Steps
from tokenmill.config.option import OptionError
from tokenmill.config.suggestions import nearest
from tokenmill.contracts.errors import path_text
from tokenmill.frontend.validation import worst_problem

Parsed = TypeVar("Parsed", bound=BaseModel)
Section = tuple[str, ...]
"""The keys that lead to a mapping."""

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
# What vLLM, llama.cpp, Ollama and transformers call our keys, and what people guess.
_CALLED_ELSEWHERE = {
    "model": ("from", "path", "model_path", "model_id", "repo"),
    "name": ("model_name", "served_model_name"),
    "system": ("system_prompt", "system_message", "instructions"),
    "chat_template": ("template", "chat_template_file"),
    "reasoning_effort": ("think", "thinking", "effort", "enable_thinking"),
    "defaults": ("parameters", "params", "options", "sampling", "generation_config"),
    "threads": ("num_thread", "num_threads", "n_threads"),
    "lora": ("adapters", "lora_modules"),
    "idle_seconds": ("keep_alive", "ttl"),
    "memory_budget": ("memory_limit", "max_memory"),
    "replicas": ("num_replicas",),
    "max_single_sequence_length": (
        *("num_ctx", "n_ctx", "ctx_size", "max_model_len"),
        *("context_length", "context_window", "context_window_size"),
    ),
    "max_num_sequence": ("max_num_seqs", "parallel", "batch_size", "max_batch_size"),
    "prefill_chunk_size": ("num_batch", "max_num_batched_tokens"),
    "tensor_parallel_shards": ("tensor_parallel", "tensor_parallel_size"),
    "additional_models": ("draft", "draft_model"),
    "max_tokens": ("num_predict", "n_predict", "max_new_tokens", "max_completion_tokens"),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences", "stop_strings"),
}
_OTHER_NAMES = {other: key for key, others in _CALLED_ELSEWHERE.items() for other in others}


def parse(
    kind: type[Parsed],
    content: Any,
    fail: Callable[[Steps, str], Exception],
    whole: str = "The file",
) -> Parsed:
    """Validate `content`. `fail` makes the error from the path to the mistake and its message."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
    # A misspelled key also leaves the right one missing, and explains more.
    unknown = [problem for problem in problems if problem["type"] in _UNKNOWN_KEY]
    steps, message = worst_problem(unknown[:1] or problems, content)
    if unknown:
        message = f"This key is unknown. {_hint(kind, steps)}"
    elif isinstance(cause := problems[0].get("ctx", {}).get("error"), OptionError):
        steps = [*steps, "engine", cause.option]
    elif message.startswith("Input should be a valid dictionary"):
        message = "Input should be a mapping of keys to values"
    raise fail(steps, f"{path_text(steps) or whole}: {message.rstrip('.')}.")


def _hint(kind: type[BaseModel], steps: Steps) -> str:
    """Names the key that was meant, wherever it belongs. If none is close, it lists the keys."""
    schema = kind.model_json_schema()
    sections = dict(_sections(schema["properties"], schema.get("$defs", {}), ()))
    here = tuple(step for step in steps[:-1] if isinstance(step, str))
    # Where a key is in several sections, the one that is fewest steps away counts.
    places: dict[str, Section] = {}
    for path in sorted(sections, key=lambda path: len(set(path) ^ set(here))):
        for key in sections[path]:
            places.setdefault(key, path)
    own_keys = sections.get(here, [])
    wrong = str(steps[-1]).lower().replace("-", "_")
    wrong = _OTHER_NAMES.get(wrong, wrong)
    meant = wrong if wrong in places else nearest(wrong, own_keys) or nearest(wrong, places)
    if meant is None:
        return f"The keys here are {', '.join(own_keys)}"
    if (place := places[meant]) == here:
        return f"The nearest is {meant}"
    if place == ("models",) or (not place and "models" not in places):
        return f"The nearest is {meant}, a key of the model's entry"
    return f"The nearest is {meant}, {f'under {place[-1]}' if place else 'at the top of the file'}"


def _sections(
    keys: dict[str, Any], definitions: dict[str, Any], path: Section
) -> Iterator[tuple[Section, list[str]]]:
    yield path, list(keys)
    for key, schema in keys.items():
        if inner := _keys_of(schema, definitions):
            yield from _sections(inner, definitions, (*path, key))


def _keys_of(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    def objects(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if "$ref" in part:
            yield from objects(definitions[part["$ref"].rpartition("/")[2]])
        for inner in (*part.get("anyOf", ()), *filter(None, [part.get("items")])):
            yield from objects(inner)
        yield part.get("properties", {})

    return {key: value for keys in objects(schema) for key, value in keys.items()}
