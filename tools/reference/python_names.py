"""The blocks of compatibility.md: the public Python names, with their signatures and fields."""

import dataclasses
import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

from pydantic import BaseModel

import tokenmill
from tokenmill import types
from tokenmill.api import sync_audio, sync_engine, token_ids
from tokenmill.api.metrics import EngineMetrics
from tokenmill.api.openai import audio, results
from tokenmill.config.engine import Mode
from tokenmill.ir.state import CacheFormat
from tokenmill.quant.recipes import RECIPES
from tokenmill.server.llm_inference.schema import PredictionResult
from tokenmill.server.registry.status import Status

Entries = dict[str, Sequence[str]]

_HANDED_OUT = {
    "chat.completions": sync_engine.ChatCompletions,
    "completions": sync_engine.Completions,
    "embeddings": sync_engine.Embedder,
    "audio.transcriptions, audio.translations": sync_audio.Transcriptions,
    "a stream": sync_engine.Stream,
    "tokenizer": token_ids.EngineTokenizer,
    "conv_template": token_ids.ConvTemplate,
    "metrics()": EngineMetrics,
}
_RESULTS = (
    *(results.ChatCompletion, results.ChatCompletionChunk, results.Completion),
    *(results.Embeddings, results.Ranking, results.Classifications, results.EncodedTexts),
    *(audio.TranscriptionVerbose, audio.TranscriptionDelta, audio.TranscriptionDone),
    *(Status, PredictionResult),
)


def blocks() -> dict[str, str]:
    return {
        "Python names": _listing(_python_names()),
        "what an engine hands out": _listing(_handed_out()),
        "named values": _listing(_values()),
        "fields of results": _listing(_result_fields()),
    }


def _listing(entries: Entries) -> str:
    wrapper = textwrap.TextWrapper(
        110, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    lines = [wrapper.fill(f"{name}: {' '.join(parts)}") for name, parts in entries.items()]
    return "\n".join(["```text", *lines, "```"])


def _signature(function: Callable[..., Any]) -> str:
    signature = inspect.signature(function)
    parameters = [
        one.replace(annotation=one.empty)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("<factory>", "[]")


def _attributes(kind: type) -> list[str]:
    sources = (inspect.getsource(one) for one in kind.__mro__ if "tokenmill" in one.__module__)
    names = set(re.findall(r"\bself\.([a-z]\w*) = ", "".join(sources)))
    if issubclass(kind, Exception):
        names |= {name for name in dir(kind) if isinstance(getattr(kind, name), property)}
    return sorted(names - {"args"})


def _members(kind: type) -> Iterator[str]:
    yield from _attributes(kind)
    for name in dir(kind):
        if name.startswith("_") or hasattr(Exception, name):
            continue
        member = getattr(kind, name)
        if inspect.isfunction(member):
            yield "await:" * inspect.iscoroutinefunction(member) + name + _signature(member)
        elif not dataclasses.is_dataclass(kind):
            yield name
    if kind is EngineMetrics:
        yield from (field.name for field in dataclasses.fields(kind))


def _python_names() -> Entries:
    entries: Entries = {}
    for name in tokenmill.__all__:
        kind = getattr(tokenmill, name)
        if kind.__name__ != name:
            entries[name] = ["=", kind.__name__]
        elif issubclass(kind, Exception):
            entries[name] = [*(base.__name__ for base in kind.__bases__), *_attributes(kind)]
        else:
            entries[name] = [_signature(kind), *_members(kind)]
    entries["types"] = types.__all__
    return entries


def _handed_out() -> Entries:
    return {name: list(_members(kind)) for name, kind in _HANDED_OUT.items()}


def _values() -> Entries:
    extras = metadata.metadata("tokenmill").get_all("Provides-Extra", [])
    return {
        "extras": sorted(set(extras) - {"dev"}),
        "quantization": list(RECIPES),
        "mode": typing.get_args(Mode),
        "kv_cache_dtype": ("auto", *typing.get_args(CacheFormat)),
    }


def _result_fields() -> Entries:
    entries: Entries = {}
    waiting: list[Any] = list(_RESULTS)
    while waiting:
        kind = waiting.pop(0)
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            entries[kind.__name__] = list(kind.model_fields)
            waiting += [field.annotation for field in kind.model_fields.values()]
        else:
            waiting += typing.get_args(kind)
    return entries
