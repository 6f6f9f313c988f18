"""How GGUF files hold Qwen's vision models: M-RoPE in the text model, and the towers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import (
    GgufHeader,
    GgufLayout,
    ProjectorHeader,
    ProjectorLayout,
    TowerTensor,
)

# The first is llama.cpp's, and the others are Ollama's.
_SECTION_KEYS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")
_ALIASES = {
    r"^(mm\.0|v\.merger\.(mlp\.0|linear_fc1))\.": "projector.up_proj.",
    r"^(mm\.2|v\.merger\.(mlp\.2|linear_fc2))\.": "projector.down_proj.",
    r"^v\.merger\.(ln_q|norm)\.": "vision.post_layernorm.",
    r"^v\.deepstack_merger\.": "projector.deepstack.",
    r"^(.*\.deepstack\.\d+)\.(linear_)?fc1\.": r"\1.up_proj.",
    r"^(.*\.deepstack\.\d+)\.(linear_)?fc2\.": r"\1.down_proj.",
}


def sections_from_gguf(header: GgufHeader) -> dict[str, Any]:
    """The entry of a text config that gives M-RoPE's sections, if the file has them."""
    stated = [header.metadata.get(key) for key in _SECTION_KEYS]
    sections = next(filter(None, stated), None)
    return {} if sections is None else {"rope_parameters": {"mrope_section": sections}}


def text_layout(architecture: str, *other_names: str) -> GgufLayout:
    return GgufLayout(
        architecture,
        config=lambda header, config: sections_from_gguf(header),
        accepted_keys=("n_deepstack_layers",),  # The tower says which layers those are.
        other_names=other_names,
    )


def _config(header: ProjectorHeader, **tower: Any) -> dict[str, Any]:
    fold = header.metadata.get("spatial_merge_size", 2)
    return {
        "model_type": header.text["model_type"],
        "image_token_id": header.token("<|image_pad|>"),
        "vision_config": {
            **header.tower,
            "layer_norm_eps": None,
            "spatial_merge_size": fold,
            **tower,
        },
    }


def _pixel_limits(header: ProjectorHeader, fewest: int, most: int) -> dict[str, Any]:
    """llama.cpp's converter drops the limits, so by default they are those of Qwen's releases."""
    stated = header.metadata
    return {
        "min_pixels": stated.get("image_min_pixels") or stated.get("shortest_edge") or fewest,
        "max_pixels": stated.get("image_max_pixels") or stated.get("longest_edge") or most,
    }


def _windowed_config(header: ProjectorHeader) -> dict[str, Any]:
    period, layers = header.metadata.get("n_wa_pattern", 8), header.tower["num_hidden_layers"]
    full = header.metadata.get("fullatt_block_indexes") or range(period - 1, layers, period)
    window = header.metadata.get("window_size", 112)
    return _config(header, fullatt_block_indexes=list(full), window_size=window)


def _deepstack_layers(header: ProjectorHeader) -> list[int]:
    marks = header.metadata.get("is_deepstack_layers", ())
    marked = [index for index, is_marked in enumerate(marks) if is_marked]
    return list(header.metadata.get("deepstack_visual_indexes", marked))


def _qwen3_config(header: ProjectorHeader) -> dict[str, Any]:
    return _config(
        header,
        num_position_embeddings=header.shapes["vision.embeddings.position_embedding.weight"][0],
        deepstack_visual_indexes=_deepstack_layers(header),
    )


def _deepstack_tensors(header: ProjectorHeader) -> Mapping[str, TowerTensor]:
    """llama.cpp numbers each merger by the tower's layer that it follows."""
    tensors = {}
    for number, layer in enumerate(_deepstack_layers(header)):
        stored = f"vision.deepstack.{layer}."
        for name in (name for name in header.shapes if name.startswith(stored)):
            tensors[name.replace(stored, f"projector.deepstack.{number}.")] = TowerTensor(name)
    return tensors


QWEN2_5_PROJECTOR = ProjectorLayout(
    "qwen2.5vl_merger",
    _windowed_config,
    lambda header: _pixel_limits(header, 56**2, 3584**2),
    _ALIASES,
    architectures=("qwen2vl", "qwen25vl"),
)
QWEN3_PROJECTOR = replace(
    QWEN2_5_PROJECTOR,
    kind="qwen3vl_merger",
    config=_qwen3_config,
    image_settings=lambda header: {
        **_pixel_limits(header, 256**2, 4096**2),
        **dict.fromkeys(("image_mean", "image_std"), 0.5),
    },
    changes=_deepstack_tensors,
    architectures=("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
)
