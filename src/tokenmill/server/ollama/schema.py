"""The fields of Ollama's requests."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt
from typing_extensions import Required, TypedDict

from tokenmill.contracts import limits
from tokenmill.contracts.options import GenerationOptions, Integer, TopLogprobs
from tokenmill.frontend.fields import FunctionCall, FunctionDefinition, ReasoningEffort, Schema
from tokenmill.text.messages import Role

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


class ModelBody(TypedDict, total=False):
    model: str | None
    options: dict[str, Any] | None
    keep_alive: KeepAlive | None
    truncate: StrictBool | None


class GenerationBody(ModelBody, total=False):
    stream: StrictBool | None
    format: Literal["json", ""] | Schema | None
    think: StrictBool | ReasoningEffort | None
    logprobs: StrictBool | None
    top_logprobs: TopLogprobs | None
    shift: StrictBool | None


class WindowOption(TypedDict, total=False):
    num_ctx: Integer | None


class OllamaOptions(GenerationOptions, WindowOption, total=False):
    """What `options` may hold, once Ollama's names for two of them are replaced."""

    cache_salt: str | None
    user: str | None


class OllamaTool(TypedDict, total=False):
    type: str | None
    function: Required[FunctionDefinition]


class OllamaMessage(TypedDict, total=False):
    role: Required[Role]
    content: str | None
    thinking: str | None
    images: list[str] | None
    tool_calls: list[FunctionCall] | None
    tool_name: str | None
    tool_call_id: str | None


class OllamaChatBody(GenerationBody, total=False):
    messages: Annotated[list[OllamaMessage], Field(max_length=limits.MAX_MESSAGES)] | None
    tools: list[OllamaTool] | None


class GenerateBody(GenerationBody, total=False):
    prompt: str | None
    system: str | None
    images: list[str] | None
    raw: StrictBool | None
    suffix: str | None
    template: str | None
    context: list[StrictInt] | None


class EmbedBody(ModelBody, total=False):
    input: str | Annotated[list[str], Field(max_length=limits.MAX_INPUTS)] | None
    dimensions: Integer | None


class OldEmbedBody(ModelBody, total=False):
    prompt: str | None


class PairBody(ModelBody, total=False):
    query: Required[str]
    passage: Required[str]


class ShowBody(TypedDict, total=False):
    model: str | None
    name: str | None


class PullBody(ShowBody, total=False):
    stream: StrictBool | None


class CopyBody(TypedDict):
    source: str
    destination: str


Uploads = Annotated[dict[str, str], Field(max_length=limits.MAX_INPUTS)]
"""The digest of each file, by its name."""
_Base = TypedDict("_Base", {"from": str | None}, total=False)


class CreateBody(PullBody, _Base, total=False):
    files: Uploads | None
    adapters: Uploads | None
    system: str | None
    template: str | None
    parameters: dict[str, Any] | None
    messages: Annotated[list[dict[str, Any]], Field(max_length=limits.MAX_MESSAGES)] | None
    license: str | list[str] | None
    quantize: str | None
    quantization: str | None
    renderer: str | None
    parser: str | None
    remote_host: str | None
