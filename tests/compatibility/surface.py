"""The public surface as the code has it. Running this module prints the blocks for the docs."""

import dataclasses
import inspect
import re
import textwrap
import typing
from importlib import metadata
from pathlib import Path

import typer
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

import tokenmill
from tokenmill import types
from tokenmill.api import sync_audio, sync_engine, token_ids
from tokenmill.api.metrics import EngineMetrics
from tokenmill.api.openai import audio, results, schema
from tokenmill.catalog.schema import json_schema
from tokenmill.cli import main
from tokenmill.config.engine import Mode
from tokenmill.ir.state import CacheFormat
from tokenmill.quant.recipes import RECIPES
from tokenmill.server import owner_routes
from tokenmill.server.app import create_app
from tokenmill.server.llm_inference.schema import PredictionResult
from tokenmill.server.registry.local import LocalModels
from tokenmill.server.registry.status import Status
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings, TransferSettings

OPTIONS = {
    "chat.completions": schema.ChatBody,
    "completions": schema.CompletionBody,
    "embeddings": schema.EmbeddingOptions,
    "audio": audio.AudioBody,
    "rerank": schema.RerankOptions,
    "classify": schema.ClassifyOptions,
    "encode": schema.EncodeOptions,
}
HANDED_OUT = {
    "chat.completions": sync_engine.ChatCompletions,
    "completions": sync_engine.Completions,
    "embeddings": sync_engine.Embedder,
    "audio.transcriptions, audio.translations": sync_audio.Transcriptions,
    "a stream": sync_engine.Stream,
    "tokenizer": token_ids.EngineTokenizer,
    "conv_template": token_ids.ConvTemplate,
    "metrics()": EngineMetrics,
}
RESULTS = [results.ChatCompletion, results.ChatCompletionChunk, results.Completion]
RESULTS += [results.Embeddings, results.Ranking, results.Classifications, results.EncodedTexts]
RESULTS += [audio.TranscriptionVerbose, audio.TranscriptionDelta, audio.TranscriptionDone]
RESULTS += [Status, PredictionResult]


def _signature(function):
    signature = inspect.signature(function)
    parameters = [
        one.replace(annotation=one.empty)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("<factory>", "[]")


def _attributes(kind):
    sources = (inspect.getsource(one) for one in kind.__mro__ if "tokenmill" in one.__module__)
    names = set(re.findall(r"\bself\.([a-z]\w*) = ", "".join(sources)))
    if issubclass(kind, Exception):
        names |= {name for name in dir(kind) if isinstance(getattr(kind, name), property)}
    return sorted(names - {"args"})


def _members(kind):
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


def python_names():
    entries = {}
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


def handed_out():
    return {name: list(_members(kind)) for name, kind in HANDED_OUT.items()}


def values():
    extras = metadata.metadata("tokenmill").get_all("Provides-Extra")
    return {
        "extras": sorted(set(extras) - {"dev"}),
        "quantization": list(RECIPES),
        "mode": typing.get_args(Mode),
        "kv_cache_dtype": ("auto", *typing.get_args(CacheFormat)),
    }


def request_options():
    shared = set(schema.RequestOptions.__annotations__)
    entries = {"both kinds of completions": sorted(shared)}
    for call, kind in OPTIONS.items():
        own = set(kind.__annotations__)
        entries[call] = sorted(own - shared if "completions" in call else own)
    return entries


def result_fields():
    entries, waiting = {}, list(RESULTS)
    while waiting:
        kind = waiting.pop(0)
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            entries[kind.__name__] = list(kind.model_fields)
            waiting += [field.annotation for field in kind.model_fields.values()]
        else:
            waiting += typing.get_args(kind)
    return entries


def commands(command=None, name="tokenmill"):
    command = command or typer.main.get_command(main.create_app())
    found = {name: command}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def flags():
    def spelled(parameter):
        if parameter.param_type_name == "argument":
            return parameter.metavar or parameter.name.upper()
        return "|".join(parameter.opts)

    return {name: list(map(spelled, command.params)) for name, command in commands().items()}


def variables():
    sources = Path(tokenmill.__file__).parent.rglob("*.py")
    text = "".join(path.read_text("utf-8") for path in sources)
    found = sorted(set(re.findall(r'"((?:TOKENMILL|MLC)_[A-Z_]+)"', text)))
    return {
        owner: [name for name in found if name.startswith(prefix)]
        for owner, prefix in (("ours", "TOKENMILL"), ("MLC LLM's", "MLC"))
    }


def routes():
    transfer = TransferSettings("127.0.0.1", 0, "secret")
    settings = ServerSettings(enable_tracing=True, enable_debug=True, transfer=transfer)
    server = create_app(Service(LocalModels([], None), settings))
    found = [one for one in iter_route_contexts(server.routes) if "/assets" not in one.path_format]
    private = {route.path for route in owner_routes.router.routes}
    found = [one for one in found if one.path_format not in private]
    return {
        method: sorted(route.path_format for route in found if method in route.methods)
        for method in ("GET", "POST", "PUT", "DELETE")
    }


def model_file_keys():
    document = json_schema()
    sections = {"the file": document} | document["$defs"]
    return {name: list(one["properties"]) for name, one in sections.items() if "properties" in one}


BLOCKS = {
    "Python names": python_names,
    "What an engine hands out": handed_out,
    "Named values": values,
    "Options of requests": request_options,
    "Fields of results": result_fields,
    "Commands and flags": flags,
    "Variables": variables,
    "Routes": routes,
    "The model file": model_file_keys,
}


def block(title):
    lines = [f"{name}: {' '.join(parts)}" for name, parts in BLOCKS[title]().items()]
    wrap = textwrap.TextWrapper(
        110, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrap.fill, lines))


if __name__ == "__main__":
    for title in BLOCKS:
        print(f"### {title}\n\n```text\n{block(title)}\n```\n")
