"""A vision tower in GGUF: llama.cpp's mmproj file, or the tensors within one of Ollama's models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import ProjectorHeader, ProjectorLayout
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.header import as_written, read_header
from tokenmill.loaders.gguf.store import GgufStore
from tokenmill.loaders.gguf.tower_store import TowerStore

ARCHITECTURE = "clip"
_TOWER_TENSORS = ("v.", "mm.")
# The projector of an audio tower, and copies of what other tensors hold.
_UNUSED_TENSORS = ("mm.a.", "v.token_embd.img_break", "v.clamp_data")
# The projector type that each of Ollama's architectures holds.
_OLLAMA_TYPES = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "mistral3": "pixtral",
    "qwen25vl": "qwen2.5vl_merger",
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "qwen3vl_merger"),
}
# The other keys of such a file describe its text model.
_OLLAMA_KEYS = ("vision.", "mm.", "spatial_merge_size")
_TOWER_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "patch_size": "patch_size",
    "image_size": "image_size",
    "rope_theta": "rope.freq_base",
    "layer_norm_eps": "attention.layer_norm_epsilon",
}
_LAYERS = "vision.encoder.layers."
# From the names of llama.cpp and of Ollama to a plan's, in turn.
_ALIASES = {
    r"^v\.blk\.": _LAYERS,
    r"\.(ln1|norm1|attn_norm)\.": ".layer_norm1.",
    r"\.(ln2|norm2|ffn_norm)\.": ".layer_norm2.",
    r"\.attn_(q|k|v|qkv)\.": r".self_attn.\1_proj.",
    r"\.attn_out(put)?\.": ".self_attn.o_proj.",
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    r"\.mlp\.(linear_)?fc1\.": ".mlp.up_proj.",
    r"\.mlp\.(linear_)?fc2\.": ".mlp.down_proj.",
    r"^v\.patch_embd_1\.weight$": "v.patch_embd.weight.1",
    r"^v\.patch_(embd|embd_0|embed|embedding|conv)\.": "vision.embeddings.patch_embedding.",
    r"^v\.(position_embd|position_embedding|pos_embed)\.": "vision.embeddings.position_embedding.",
    r"^v\.class_embd$": "vision.embeddings.class_embedding",
    r"^v\.(pre_ln|encoder_norm)\.": "vision.pre_layrnorm.",
    r"^v\.(post_ln|post_layernorm)\.": "vision.post_layernorm.",
    r"^v\.": "vision.",
    r"^mm\.": "projector.",
}


@dataclass(frozen=True)
class Projector:
    path: Path
    kind: str | None
    """Its projector type. None for a file without a vision tower, such as one for audio."""
    values: Mapping[str, Any]
    """The metadata, without the architecture's prefix and without "vision."."""
    arrays: list[StoredArray]
    is_ollamas: bool


def is_projector(path: Path) -> bool:
    """Whether this is an mmproj file, whatever it is called."""
    try:
        metadata, _ = read_header(path)
    except (ModelLoadError, OSError):
        return False
    return metadata.values.get("general.architecture") == ARCHITECTURE


def holds_tower(text: GgufStore) -> bool:
    return any(array.name.startswith("v.") for array in text.arrays.all)


def read_projector(path: Path) -> Projector:
    metadata, stored = read_header(path)
    architecture = metadata.require("general.architecture", str)
    arrays = [
        array
        for array in stored
        if array.name.startswith(_TOWER_TENSORS) and not array.name.startswith(_UNUSED_TENSORS)
    ]
    has_tower = any(array.name.startswith("v.") for array in arrays)
    if architecture != ARCHITECTURE and not has_tower:
        raise ModelLoadError(
            f"{path} is a model of the architecture {architecture[:80]!r}, not an mmproj file."
        )
    values = {}
    for name, value in sorted(metadata.values.items(), key=lambda item: ".vision." in item[0]):
        key = name.removeprefix(f"{architecture}.")
        if architecture == ARCHITECTURE or key.startswith(_OLLAMA_KEYS):
            values[key.removeprefix("vision.")] = as_written(value)
    if architecture != ARCHITECTURE:
        return Projector(path, _OLLAMA_TYPES.get(architecture, architecture), values, arrays, True)
    # LLaVA's first files name no type.
    kind = str(values.get("projector_type", "mlp"))[:80] if has_tower else None
    return Projector(path, kind, values, arrays, False)


def with_tower(text: Checkpoint, projector: Projector, layout: ProjectorLayout) -> Checkpoint:
    """The checkpoint of a GGUF text model, as that of the whole model with its vision tower."""
    assert isinstance(text.tensors, GgufStore)
    architecture, width = text.tensors.architecture, text.config["hidden_size"]
    if layout.architectures and architecture not in layout.architectures:
        raise ModelLoadError(
            f"It is for the architecture {layout.architectures[0]}, not for {architecture}."
        )
    stated = projector.values.get("projection_dim", width)
    if layout.states_width and stated != width:
        raise ModelLoadError(f"It gives rows of {stated} values, and the model takes {width}.")
    arrays = _under_plan_names(projector, layout)
    shapes = {name: array.shape for name, array in arrays.items()}
    header = ProjectorHeader(
        metadata=projector.values,
        shapes=shapes,
        tower=_tower_config(projector, shapes),
        text=text.config,
        token_id=text.vocabulary.tokenizer.token_to_id,
        is_ollamas=projector.is_ollamas,
    )
    colours = {key: header.metadata.get(key) for key in ("image_mean", "image_std")}
    try:
        config = {"model_type": layout.model_type, "text_config": text.config}
        config["tie_word_embeddings"] = text.config["tie_word_embeddings"]
        config |= layout.config(header)
        image_settings = {"do_resize": True, **layout.image_settings(header)}
        tensors = TowerStore(text.tensors, arrays, layout.changes(header))
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise damaged(projector.path, f"its metadata is incomplete ({error!r})") from None
    return replace(
        text,
        config=config,
        tensors=tensors,
        image_settings=image_settings | {key: value for key, value in colours.items() if value},
    )


def _under_plan_names(projector: Projector, layout: ProjectorLayout) -> dict[str, StoredArray]:
    arrays = {}
    for array in projector.arrays:
        name = array.name
        for pattern, replacement in (*layout.aliases.items(), *_ALIASES.items()):
            name = re.sub(pattern, replacement, name)
        arrays[name] = array
    # llama.cpp's earlier converters gave the MLP's two layers each other's names.
    down = arrays.get(f"{_LAYERS}0.mlp.down_proj.weight")
    if down is None or down.shape[0] == projector.values.get("embedding_length"):
        return arrays
    other = {".up_proj.": ".down_proj.", ".down_proj.": ".up_proj."}
    return {
        re.sub(r"\.(up|down)_proj\.", lambda part: other[part[0]], name): array
        for name, array in arrays.items()
    }


def _tower_config(projector: Projector, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Some converters state a wrong depth or width of the MLP, so the tensors decide those."""
    values = projector.values
    config = {name: values[key] for name, key in _TOWER_KEYS.items() if key in values}
    widths = [
        shape[0]
        for name, shape in shapes.items()
        if name.startswith(_LAYERS) and name.endswith(".mlp.up_proj.weight")
    ]
    if not widths:
        return config
    return config | {"num_hidden_layers": len(widths), "intermediate_size": widths[0]}
