"""What decides a model's results, so that a batch job does not go on with another model.

Jobs store fingerprints, so these must stay the same from one release to the next. They are made of
the content of files and of the options that were given, and of nothing that is derived from those.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.loaders.digest import digest_files
from tokenmill.loaders.files import Stamp, stamp_of
from tokenmill.loaders.merged import MergedStore
from tokenmill.loading.load import PreparedModel

Aspects = dict[str, str]
"""Values by names that a message can show."""

_DIGEST = "sha256:"
_SETTINGS_FILES = (
    *("*config.json", "*/config.json", "config_*.json", "modules.json", "adapter_model.*"),
    *("tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "*.model", "*.tiktoken", "tekken*"),
    *("chat_template.*", "additional_chat_templates/*"),
)
# These change no result, or count through their files. Every other option counts, a new one too.
_LEFT_OUT = {
    *("device", "threads", "allow_media_hosts", "lora", "adapter", "mmproj"),
    *("model", "model_lib", "opt", "mode", "verbose", "gpu_memory_utilization"),
    *("max_num_sequence", "max_total_sequence_length", "prefill_chunk_size", "prefill_mode"),
    *("additional_models", "speculative_mode", "spec_draft_length", "spec_tree_width"),
    *("shard_draft_model", "pipeline_parallel_stages", "tensor_parallel_address"),
    *("prefix_cache_mode", "prefix_cache_max_num_recycling_seqs", "max_history_size"),
    *("kv_cache_host_size", "kv_cache_dir", "kv_cache_dir_size", "kv_cache_url"),
    *("kv_cache_page_size", "kv_state_kind", "gpu_layers", "cpu_moe_layers", "cpu_moe"),
}


class Fingerprint:
    """Made as a model loads. Its files are read only when `aspects` is first asked for."""

    def __init__(self, prepared: PreparedModel) -> None:
        model, options = prepared.model, prepared.options
        origin = Path(model.checkpoint.config_origin)
        folders = [origin.parent] if origin.suffix == ".json" else []  # GGUF holds its settings.
        if isinstance(tensors := model.checkpoint.tensors, MergedStore):
            folders += tensors.adapter_folders
        settings = [
            path
            for folder in folders
            for pattern in _SETTINGS_FILES
            for path in sorted(folder.glob(pattern))
            if path.is_file()
        ]
        self._files = {
            "the weights": _stamps(tensors.arrays.paths),
            "the model's tokenizer and settings": _stamps(settings),
        }
        given = _given(options.config, EngineConfig()) | _given(options, ModelOptions())
        given |= {**options.defaults, "messages": options.messages or None}
        given["device"] = "a GPU" if model.has_own_memory else None
        self._options = {
            name: json.dumps(value, default=str)
            for name, value in given.items()
            if value is not None
        }
        if "chat_template" in self._options:  # It may name a file, whose content may change.
            templates = dict(model.checkpoint.vocabulary.chat_templates)
            self._options["chat_template"] = _DIGEST + _hash(templates)
        if options.lora:
            adapters = sorted(zip(options.lora, model.adapter_digests, strict=True))
            self._options["the adapters"] = _DIGEST + _hash(adapters)

    def files_have_changed(self) -> bool:
        return any(_stamps(stamps) != stamps for stamps in self._files.values())

    @cached_property
    def aspects(self) -> Aspects:
        return {name: _digest(stamps) for name, stamps in self._files.items()} | self._options


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Names what differs, with the values that a person can read."""
    described = []
    for name in sorted(before.keys() | now.keys()):
        old, new = before.get(name, "not set"), now.get(name, "not set")
        if old != new:
            is_readable = not (old.startswith(_DIGEST) or new.startswith(_DIGEST))
            described.append(f"{name} ({old[:80]} then, {new[:80]} now)" if is_readable else name)
    return ", ".join(described)


def _given(
    options: ModelOptions | EngineConfig, usual: ModelOptions | EngineConfig
) -> dict[str, Any]:
    names = [field.name for field in fields(usual) if field.name not in _LEFT_OUT]
    values = {name: getattr(options, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(usual, name)}


def _stamps(paths: Iterable[Path]) -> dict[Path, Stamp | None]:
    stamps: dict[Path, Stamp | None] = dict.fromkeys(paths)
    for path in stamps:
        with contextlib.suppress(OSError):
            stamps[path] = stamp_of(path)
    return stamps


def _digest(stamps: Mapping[Path, Stamp | None]) -> str:
    """If a file has changed since the load, its stamp is hashed in place of its content."""
    if _stamps(stamps) != stamps or None in stamps.values():
        return _DIGEST + _hash(repr(list(stamps.values())))
    return _DIGEST + digest_files(stamps)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
