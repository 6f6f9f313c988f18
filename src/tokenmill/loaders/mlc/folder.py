"""A folder with mlc-chat-config.json."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.checkpoint import Checkpoint, Vocabulary
from tokenmill.loaders.files import read_json
from tokenmill.loaders.mlc.conversation import Conversation
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE, index_name, read_index
from tokenmill.loaders.mlc.store import SCHEMES, MlcStore
from tokenmill.loaders.tokenizers.folder import read_vocabulary

_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_RENAMED = {
    "position_embedding_base": "rope_theta",
    "context_window_size": "max_position_embeddings",
    "sliding_window_size": "sliding_window",
}
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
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
    config = _model_config(settings, path)
    stored_rows = config.get("vocab_size", 0)
    active = settings.get("active_vocab_size")
    if type(active) is int and type(stored_rows) is int and active < stored_rows:
        config["vocab_size"] = active

    shards = read_index(folder / index_name([entry.name for entry in folder.iterdir()]))
    for shard in shards:
        shard.check_size()
    arrays = ArrayCatalog(
        folder, MLC_CONFIG_FILE, (array for shard in shards for array in shard.arrays)
    )
    block = config.get("weight_block_size") or [128, 128]
    return Checkpoint(
        container="MLC",
        scheme=scheme,
        config=config,
        generation_config={name: settings[name] for name in _SAMPLING if name in settings},
        config_origin=str(path),
        generation_origin=str(path),
        vocabulary=_vocabulary(folder, settings.get("conv_template"), config.get("vocab_size")),
        tensors=MlcStore(arrays, shards, scheme, stored_rows, block),
    )


def _model_config(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    inner = settings.get("model_config")
    if not isinstance(inner, dict):
        raise ModelLoadError(f"{path} has no model_config. {_REMEDY}")
    outer = {key: settings.get(key) for key in ("context_window_size", "sliding_window_size")}
    config = {"vocab_size": settings.get("vocab_size")}
    for key, value in (*inner.items(), *outer.items()):
        # MLC writes 0 and -1 for what it infers or does not use.
        if value is not None and not (type(value) is int and value in (0, -1)):
            config[_RENAMED.get(key, key)] = value
    if settings.get("model_type") not in _FAMILIES:
        raise ModelLoadError(
            f"{path}: of MLC's folders, only {', '.join(_FAMILIES)} are supported, not "
            f"{settings.get('model_type')!r}. Use the model's safetensors."
        )
    if "sliding_window" in config and settings["model_type"] != "mistral":
        raise ModelLoadError(
            f"{path}: only mistral may have a sliding window. Use the model's safetensors."
        )
    return config | {"model_type": settings.get("model_type")}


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
