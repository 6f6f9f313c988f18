"""The fields of Ollama's requests."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool
from typing_extensions import Required, TypedDict

from tokenmill.api import limits
from tokenmill.api.format_options import Schema
from tokenmill.api.options import CalledFunction, Count, ReasoningEffort, TopLogprobs

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_UNIT = "(ns|us|µs|ms|s|m|h)"
_DURATION = re.compile(f"[-+]?(({_NUMBER}{_UNIT})+|{_NUMBER})")
_LONGEST_SECONDS = 1e9


def _seconds(value: object) -> float:
    """A number of seconds, or text such as "1h30m". Below zero it means for ever."""
    if isinstance(value, str) and len(value) < 64 and _DURATION.fullmatch(value):
        parts = re.findall(f"{_NUMBER}{_UNIT}?", value)
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
        value = -seconds if value.startswith("-") else seconds
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise ValueError('Input should be seconds, or a duration such as "5m"')
    return value if 0 <= value < _LONGEST_SECONDS else math.inf


KeepAlive = Annotated[float, BeforeValidator(_seconds, json_schema_input_type=float | str)]


class ModelRequest(TypedDict, total=False):
    model: str | None
    options: dict[str, Any] | None
    keep_alive: KeepAlive | None


class _GenerationRequest(ModelRequest, total=False):
    stream: StrictBool | None
    format: Literal["json", ""] | Schema | None
    think: StrictBool | ReasoningEffort | None
    logprobs: StrictBool | None
    top_logprobs: TopLogprobs | None


class OllamaCall(TypedDict, total=False):
    id: str | None
    function: Required[CalledFunction]


class OllamaMessage(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | None
    thinking: str | None
    images: list[str] | None
    tool_calls: list[OllamaCall] | None
    tool_name: str | None
    tool_call_id: str | None


class OllamaChatRequest(_GenerationRequest, total=False):
    messages: Annotated[list[OllamaMessage], Field(max_length=limits.MAX_MESSAGES)] | None
    tools: list[dict[str, Any]] | None


class GenerateRequest(_GenerationRequest, total=False):
    prompt: str | None
    system: str | None
    images: list[str] | None
    raw: StrictBool | None


class EmbedRequest(ModelRequest, total=False):
    input: str | list[str] | None
    truncate: StrictBool | None
    dimensions: Count | None


class OldEmbedRequest(ModelRequest, total=False):
    prompt: str | None


class PairRequest(ModelRequest, total=False):
    query: Required[str]
    passage: Required[str]


class ShowRequest(TypedDict, total=False):
    model: str | None
    name: str | None
