"""A folder with mlc-chat-config.json."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.pictures import CLIP_COLOURS
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.checkpoint import Checkpoint, Vocabulary
from tokenmill.loaders.files import read_json
from tokenmill.loaders.mlc.conversation import Conversation
from tokenmill.loaders.mlc.layouts import find_layout
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE, index_name, read_index
from tokenmill.loaders.mlc.store import SCHEMES, MlcStore
from tokenmill.loaders.tokenizers.folder import read_vocabulary

_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_RENAMED = {
    "position_embedding_base": "rope_theta",
    "context_window_size": "max_position_embeddings",
    "sliding_window_size": "sliding_window",
}
_POSITION_TABLE = re.compile(r"(transformer\.wpe|embeddings\.position_embeddings)\.(q_)?weight")
_PHI3_CROPS = 4
_REMEDY = "Make it again with a current `mlc_llm gen_config`, or use the model's safetensors."


def read_mlc(folder: Path) -> Checkpoint:
    path = folder / MLC_CONFIG_FILE
    settings = read_json(path)
    scheme = str(settings.get("quantization"))
    if scheme not in SCHEMES:
        raise ModelLoadError(
            f"{path}: the quantization {scheme!r} is not supported. "
            f"Use a copy of the model with one of {', '.join(SCHEMES)}."
        )
    layout = find_layout(settings.get("model_type"), str(path))
    shards = read_index(folder / index_name([entry.name for entry in folder.iterdir()]))
    for shard in shards:
        shard.check_size()
    arrays = ArrayCatalog(
        folder, MLC_CONFIG_FILE, (array for shard in shards for array in shard.arrays)
    )
    config = _model_config(settings, path) | _from_tensors(arrays)
    if "sliding_window" in config and not layout.has_sliding_window:
        raise ModelLoadError(
            f"{path}: {config['model_type']} may not have a sliding window in MLC's folders. "
            "Use the model's safetensors."
        )
    tensors = MlcStore(arrays, layout, shards, scheme, config)
    active, stored_rows = settings.get("active_vocab_size"), config.get("vocab_size")
    if type(active) is int and type(stored_rows) is int and active < stored_rows:
        config["vocab_size"] = active
    if layout.pooling is None:
        vocabulary = _vocabulary(folder, settings.get("conv_template"), config.get("vocab_size"))
    else:
        vocabulary = read_vocabulary(folder)
    return Checkpoint(
        container="MLC",
        scheme=scheme,
        config=config | layout.config(config),
        generation_config={name: settings[name] for name in _SAMPLING if name in settings},
        config_origin=str(path),
        generation_origin=str(path),
        vocabulary=vocabulary,
        tensors=tensors,
        pooling=layout.pooling,
        image_settings=_image_settings(config),
    )


def _model_config(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    inner = settings.get("model_config")
    if not isinstance(inner, dict):
        raise ModelLoadError(f"{path} has no model_config. {_REMEDY}")
    outer = {key: settings.get(key) for key in ("context_window_size", "sliding_window_size")}
    config = _translated(inner | {key: value for key, value in outer.items() if _is_set(value)})
    if "vision_config" not in config:  # Only the text model was converted.
        config = config.pop("text_config", {}) | config
    own = {"vocab_size": settings.get("vocab_size")}
    return own | config | {"model_type": settings.get("model_type")}


def _translated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Where MLC keeps a key of transformers beside its own, the former is the model's."""
    config = {
        key: _translated(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in values.items()
        if key != "kwargs" and (_is_set(value) or key == "first_k_dense_replace")
    }
    renamed = {name: config.pop(key) for key, name in _RENAMED.items() if key in config}
    return renamed | config


def _is_set(value: object) -> bool:
    """MLC writes 0 and -1 for what it infers or does not use."""
    return value is not None and not (type(value) is int and value in (0, -1))


def _from_tensors(arrays: ArrayCatalog) -> dict[str, Any]:
    """MLC stores some tied heads again, and its window need not be a table's length."""
    config: dict[str, Any] = {}
    for array in arrays.all:
        if array.name in ("lm_head.weight", "lm_head.q_weight"):
            config["tie_word_embeddings"] = False
        elif _POSITION_TABLE.fullmatch(array.name) and array.shape:
            config["max_position_embeddings"] = array.shape[0]
    return config


def _image_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A folder has none, and MLC prepares every image as CLIP does."""
    if not isinstance(tower := config.get("vision_config"), dict):
        return {}
    if config["model_type"] == "phi3_v":
        return CLIP_COLOURS | {"num_crops": _PHI3_CROPS}
    return CLIP_COLOURS | {"size": {"shortest_edge": tower.get("image_size")}}


def _vocabulary(folder: Path, template: object, rows: Any) -> Vocabulary:
    path = folder / MLC_CONFIG_FILE
    try:
        conversation = Conversation.model_validate(template)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("conv_template", *problem["loc"])))
        raise ModelLoadError(f"{path}: {place}: {problem['msg']}. {_REMEDY}") from None
    prefix = tuple(conversation.system_prefix_token_ids or ())
    if type(rows) is int and not all(0 <= token < rows for token in prefix):
        raise ModelLoadError(
            f"{path}: system_prefix_token_ids is outside the vocabulary. {_REMEDY}"
        )
    vocabulary = read_vocabulary(folder)
    return replace(
        vocabulary,
        chat_templates={"default": conversation.as_jinja()},
        end_tokens=vocabulary.end_tokens | set(conversation.stop_token_ids),
        end_strings=tuple(filter(None, conversation.stop_str)),
        chat_prefix=prefix,
    )
