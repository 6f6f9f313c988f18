"""Mistral Small 3.1 and later, and Ministral 3, with Pixtral's tower (arXiv:2410.07073).

The GGUF architecture holds the text model, with or without Ministral 3's query scale.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import (
    GgufHeader,
    GgufLayout,
    ProjectorHeader,
    ProjectorLayout,
    TowerTensor,
)
from tokenmill.contracts.pictures import CLIP_COLOURS, Piece
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.family import Family, family_of
from tokenmill.models.image_processor import ImageProcessor
from tokenmill.models.layers import Model, NormStyle, read_activation
from tokenmill.models.text_part import TEXT_ALIASES
from tokenmill.models.vision import TowerOptions, VisionTower, sees_images, without_tower

if TYPE_CHECKING:
    from PIL.Image import Image

_ALIASES = TEXT_ALIASES | {
    r"^(model\.)?vision_tower\.": "vision.",
    r"^(model\.)?multi_modal_projector\.(patch_merger\.)?": "projector.",
    r"^vision\.patch_conv\.": "vision.embeddings.patch_embedding.",
    r"^vision\.ln_pre\.": "vision.pre_layrnorm.",
    r"^vision\.transformer\.": "vision.encoder.",
    r"^(vision\..*)\.attention\.": r"\1.self_attn.",
    r"^(vision\..*)\.feed_forward\.": r"\1.mlp.",
    r"^(vision\..*)\.attention_norm\.": r"\1.layer_norm1.",
    r"^(vision\..*)\.ffn_norm\.": r"\1.layer_norm2.",
}
_HEADS = ("lm_head.weight", "language_model.lm_head.weight")
_COARSE_SIDE = 512


class PixtralProcessor(ImageProcessor):
    """The picture at its own size, up to a longest side. A token ends each of its rows."""

    defaults = CLIP_COLOURS | {"size": {"longest_edge": 1024}}

    def __init__(self, config: Config, patch_size: int, fold: int) -> None:
        super().__init__(config, patch_size, fold)
        self._token_side = patch_size * fold
        allowed = math.isqrt(config.overrides.max_image_tokens) * self._token_side
        self._longest = min(self.side("longest_edge"), allowed)
        self.most_patches = (math.ceil(self._longest / self._token_side) * fold) ** 2

    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        longest = min(self._longest, _COARSE_SIDE) if is_coarse else self._longest
        ratio, side = max(1, max(image.size) / longest), self._token_side
        columns, rows = (max(1, math.ceil(int(own / ratio) / side)) for own in image.size)
        tile = self.tile(self.resized(image, columns * side, rows * side))
        pieces: list[Piece] = []
        for start in range(0, rows * columns, columns):
            pieces += [replace(tile, rows=range(start, start + columns)), "[IMG_BREAK]"]
        return [*pieces[:-1], "[IMG_END]"]


class Pixtral(VisionTower):
    def __init__(self, config: Config) -> None:
        config = config.with_defaults(
            hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
        )
        function = read_activation(config, "hidden_act", "gelu")
        super().__init__(config, TowerOptions(NormStyle(1e-5), function, False, gated_mlp=True))
        self.patch_size = config.size("patch_size", 16)

    def embed(self) -> Value:
        frequencies = self.rope_frequencies(self.head_size)
        self.use_rope(frequencies[0::2], frequencies[1::2])
        x = self.embed_patches(self.trace.features(3 * self.patch_size**2), has_bias=False)
        return self.norm(x, "vision.pre_layrnorm")


class Mistral3(Model):
    def __init__(self, config: Config) -> None:
        if "text_config" not in config:
            raise config.error("text_config is missing")
        # The published configs leave the tie at a default that their own tensors contradict.
        has_head = any(name in config.overrides.stored_tensors for name in _HEADS)
        text = config.text_part().with_defaults(model_type="mistral", tie_word_embeddings=True)
        self._text = text.with_values(tie_word_embeddings=False) if has_head else text
        self._config = config.with_aliases(image_token_index="image_token_id")

    def plan(self) -> ModelPlan:
        config, text = self._config, family_of(self._text).model(self._text).plan()
        if text.pooling is not None or not sees_images(config):
            return without_tower(text, config, _ALIASES)
        tower, fold = Pixtral(config.section("vision_config")), config.size("spatial_merge_size", 2)
        processor = PixtralProcessor(config, tower.patch_size, fold)
        config = config.with_defaults(image_token_index=10, vision_feature_layer=-1)
        token = config.token("image_token_index", text.vocabulary_size)
        x = tower.encode(tower.embed(), tower.layers_before(config, "vision_feature_layer"))
        images = ImageInput(token, processor.most_patches, processor.cut)
        tokens = self._project(tower, x, fold)
        return tower.join(text, tokens, images, _ALIASES, (r"^vision\.encoder\.",))

    def _project(self, tower: Pixtral, x: Value, fold: int) -> Value:
        """From [patches, tower's width] to a row of the text model for each square of patches."""
        trace, config, hidden = tower.trace, self._config, self._text.size("hidden_size")
        weight = tower.vector("projector.norm.weight", x.width)
        x = trace.norm(x, x.width, self._text.number("rms_norm_eps", 1e-6), weight=weight)
        squares = trace.emit(OutputRows(x, fold**2, interleaves=True))
        x = tower.linear(squares, "projector.merging_layer", x.width)
        has_bias = config.flag("multimodal_projector_bias", False)
        x = tower.linear(x, "projector.linear_1", hidden, has_bias)
        x = trace.activate(x, read_activation(config, "projector_hidden_act", "gelu"))
        return tower.linear(x, "projector.linear_2", hidden, has_bias)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(config["rope_scaling"] or {})
    if beta := header.metadata.get("attention.temperature_scale"):
        rope["llama_4_scaling_beta"] = beta
    rope["rope_theta"] = config.get("rope_theta")
    return {"model_type": "ministral3", "rope_scaling": None, "rope_parameters": rope}


def _tower_from_gguf(header: ProjectorHeader) -> dict[str, Any]:
    if "projector.merging_layer.weight" not in header.shapes:
        raise ModelLoadError(
            "Projectors without a patch merger, as in Pixtral 12B, are not supported."
        )
    tower = {
        **header.tower,
        "layer_norm_eps": None,
        "hidden_act": "gelu" if header.metadata.get("use_gelu") else "silu",
    }
    return {
        "vision_config": tower,
        "spatial_merge_size": header.metadata.get("spatial_merge_size", 2),
        "multimodal_projector_bias": "projector.linear_1.bias" in header.shapes,
        "image_token_index": header.token("[IMG]"),
    }


def _settings_from_gguf(header: ProjectorHeader) -> dict[str, Any]:
    longest = header.metadata.get("preproc_image_size") or header.tower["image_size"]
    return {"size": {"longest_edge": longest}}


def _tower_changes(header: ProjectorHeader) -> dict[str, TowerTensor]:
    """llama.cpp's converter reorders the heads for interleaved RoPE, and Ollama's does not."""
    if header.is_ollamas:
        return {}
    pairs = np.arange(header.tower["hidden_size"]).reshape(
        header.tower["num_attention_heads"], -1, 2
    )
    change = TowerTensor(rows=pairs.transpose(0, 2, 1).ravel().tolist())
    return dict.fromkeys(("self_attn.q_proj.weight", "self_attn.k_proj.weight"), change)


FAMILY = Family(
    Mistral3,
    model_types=("mistral3",),
    gguf=GgufLayout(
        "mistral3",
        config=_from_gguf,
        permutes_qk=True,
        reads_rope_freqs=True,
        accepted_keys=("image_token_index", "spatial_merge_size"),
        fixed_keys={"rope.scaling.mscale": 1},
    ),
    projector=ProjectorLayout(
        "pixtral",
        _tower_from_gguf,
        _settings_from_gguf,
        aliases={
            r"^mm\.([12])\.": r"projector.linear_\1.",
            r"^mm\.input_norm\.": "projector.norm.",
            r"^mm\.patch_merger\.(merging_layer\.)?": "projector.merging_layer.",
        },
        changes=_tower_changes,
        architectures=("mistral3", "llama"),
    ),
)
