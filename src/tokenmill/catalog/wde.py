"""wde's deployment files."""

from typing import Any

from tokenmill.catalog.document import Document
from tokenmill.catalog.foreign import Conversion
from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.options import ServedDefaults

_KINDS = ("chat", "retriever", "reranker")
_MOVES = {
    "served_model_name": "name",
    "max_model_len": "engine.max_single_sequence_length",
    "max_num_requests": "engine.max_num_sequence",
    "gpu_memory_utilization": "engine.gpu_memory_utilization",
}
_DEFAULTS = {key: f"defaults.{key}" for key in ServedDefaults.__annotations__}


def is_wde(content: Any) -> bool:
    return isinstance(content, dict) and "models" not in content and any(map(content.get, _KINDS))


def convert(document: Document) -> tuple[list[ModelEntry], list[str]]:
    """The file's models, and the settings without effect."""
    file = Conversion(document, (), document.content)
    caches = {}
    for index, item in enumerate(file.take("remote_kv_cache", list) or ()):
        cache = Conversion(document, ("remote_kv_cache", index), item)
        caches[cache.take("model", str)] = cache
    entries, left_over = [], []
    for kind in _KINDS:
        for index, item in enumerate(file.take(f"{kind}.models", list) or ()):
            content = {"model": item} if isinstance(item, str) else item
            model = Conversion(document, (kind, "models", index), content)
            _convert_model(model)
            if kind == "chat":
                _convert_chat(model, caches.get(model.take("model")))
            entries.append(model.entry())
            left_over += model.left_over()
    left_over += [f"remote_kv_cache.{key}" for one in caches.values() for key in one.left_over()]
    return entries, list(dict.fromkeys(left_over + file.left_over()))


def _convert_model(model: Conversion) -> None:
    name, revision = model.take("model", str), model.take("engine_args.revision", str)
    model.put("name", name, "model")
    model.put("model", f"{name}@{revision}" if name and revision else name, "model")
    model.move("engine_args", _MOVES)
    copies = "engine_args.data_parallel_size"
    model.put("replicas", model.take(copies, int) or None, copies)


def _convert_chat(model: Conversion, cache: Conversion | None) -> None:
    model.move("engine_args", {"max_num_batched_tokens": "engine.prefill_chunk_size"})
    model.move("engine_args.default_options", _DEFAULTS)
    if model.take("engine_args.enable_prefix_caching", bool) is False:
        model.put("engine.prefix_cache_mode", "disable")
        return
    if swap := model.take("engine_args.swap_space", (float, int)):
        model.put("engine.kv_cache_host_size", f"{swap}GiB", "engine_args.swap_space")
    if cache is not None and (folder := cache.take("engine_args.kv_cache_folder", str)):
        model.take("engine_args.remote_kv_cache_server")
        model.put("engine.kv_cache_dir", folder)
        if size := cache.take("engine_args.file_space", (float, int)):
            model.put("engine.kv_cache_dir_size", f"{size}GB")
