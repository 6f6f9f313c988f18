"""How mmproj files hold the towers of Gemma 4."""

import math
from typing import Any

from tokenmill.contracts.layouts import ProjectorHeader, ProjectorLayout, TowerTensor

_PATCHES = "vision.embeddings.patch_embedding.weight"
_POSITIONS = "vision.embeddings.position_embedding.weight"
_FIRST_ATTENTION = "vision.encoder.layers.0.self_attn"
_ALIASES = {
    r"^mm\.input_projection\.": "projector.linear.",
    r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.attn_post_norm\.": ".post_attention_layernorm.",
    r"\.ffn_post_norm\.": ".post_feedforward_layernorm.",
    r"^v\.patch_norm\.([12])\.": r"vision.patch_ln\1.",
    r"^v\.patch_norm\.3\.": "vision.pos_norm.",
}


def _is_unified(header: ProjectorHeader) -> bool:
    return "num_hidden_layers" not in header.tower


def _patch_side(header: ProjectorHeader) -> int:
    return math.isqrt(math.prod(header.shapes[_PATCHES][1:]) // 3)


def _config(header: ProjectorHeader) -> dict[str, Any]:
    # No key says so, but only E2B and E4B, which have embeddings for each layer, stay causal.
    sees_ahead = None if header.text.get("hidden_size_per_layer_input") else "vision"
    vision = _embedder(header) if _is_unified(header) else _tower(header)
    return {
        "model_type": "gemma4_unified" if _is_unified(header) else "gemma4",
        "text_config": {**header.text, "use_bidirectional_attention": sees_ahead},
        "vision_config": vision | {"rms_norm_eps": header.tower.get("layer_norm_eps")},
        "image_token_id": header.token("<|image|>"),
        "boi_token_id": header.token("<|image>"),
        "eoi_token_id": header.token("<image|>"),
    }


def _tower(header: ProjectorHeader) -> dict[str, Any]:
    shapes = header.shapes
    (head_size,) = shapes[f"{_FIRST_ATTENTION}.q_norm.weight"]
    return {
        **header.tower,
        "layer_norm_eps": None,
        "head_dim": head_size,
        "num_key_value_heads": shapes[f"{_FIRST_ATTENTION}.k_proj.weight"][0] // head_size,
        "pooling_kernel_size": header.metadata.get("projector.scale_factor"),
        "position_embedding_size": shapes[_POSITIONS][1],
        "use_clipped_linears": f"{_FIRST_ATTENTION}.q_proj.input_max" in shapes,
        "standardize": "vision.std_bias" in shapes,
    }


def _embedder(header: ProjectorHeader) -> dict[str, Any]:
    _, positions, width = header.shapes[_POSITIONS]
    sizes = {"patch_size": _patch_side(header), "pooling_kernel_size": 1}
    return sizes | {"mm_embed_dim": width, "mm_posemb_size": positions}


def _changes(header: ProjectorHeader) -> dict[str, TowerTensor]:
    """The files have a patch's channels first, and a table of positions for each axis."""
    side, table = _patch_side(header), header.shapes[_POSITIONS]
    changes = {_PATCHES: TowerTensor(view=(table[-1], 3, side, side), axes=(0, 2, 3, 1))}
    if not _is_unified(header):
        tables = {f"{_POSITIONS}[{axis}]": TowerTensor(_POSITIONS, axis) for axis in range(2)}
        return changes | tables
    gains = TowerTensor(view=(3, side, side), axes=(1, 2, 0))
    changes |= dict.fromkeys(("vision.patch_ln1.weight", "vision.patch_ln1.bias"), gains)
    return changes | {_POSITIONS: TowerTensor(view=table, axes=(1, 0, 2))}


PROJECTOR = ProjectorLayout(
    "gemma4v",
    _config,
    aliases=_ALIASES,
    changes=_changes,
    architectures=("gemma4",),
    other_kinds=("gemma4uv",),
)
