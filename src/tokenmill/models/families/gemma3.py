"""Gemma 3 (arXiv:2503.19786): QK-norm, and five sliding layers with their own RoPE to a full one.

A picture is one square tile of SigLIP, whose patches are averaged into tokens that see each other.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenmill.contracts.layouts import (
    GgufHeader,
    GgufLayout,
    ProjectorHeader,
    ProjectorLayout,
    TowerTensor,
)
from tokenmill.contracts.pictures import Piece
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.plan import ImageInput, ModelPlan, Pooling
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions, read_sliding_layers
from tokenmill.models.families.gemma2 import Gemma2, attention_from_gguf
from tokenmill.models.family import Family
from tokenmill.models.image_processor import BILINEAR, ImageProcessor
from tokenmill.models.layer_types import periodic_pattern
from tokenmill.models.text_part import TEXT_ALIASES
from tokenmill.models.vision import SquareTower, sees_images, without_tower

if TYPE_CHECKING:
    from PIL.Image import Image

_LAYERS_OF_27B = 62
_TOWER_ALIASES = {
    r"^(model\.)?vision_tower\.(vision_model\.)?": "vision.",
    r"^(model\.)?multi_modal_projector\.": "projector.",
    r"^projector\.mm_soft_emb_norm\.": "projector.norm.",
    r"^projector\.mm_input_projection_weight": "projector.linear.weight",
}
_TOKENS = {"boi_token_index": 255999, "eoi_token_index": 256000, "image_token_index": 262144}
_MARGIN = "\n\n"


class Gemma3Processor(ImageProcessor):
    """The picture, stretched to a square. With pan and scan, crops of a long one follow."""

    defaults = {"resample": BILINEAR}  # noqa: RUF012

    def __init__(self, tower: "Gemma3Tower", opening: int, closing: int) -> None:
        super().__init__(tower.config, tower.patch_size, tower.fold)
        self._side, self._opening, self._closing = tower.tile_size, opening, closing
        settings = self.settings
        self._pans = settings.flag("do_pan_and_scan", False)
        self._shortest_crop = settings.size("pan_and_scan_min_crop_size", 256)
        self._most_crops = settings.size("pan_and_scan_max_num_crops", 4)
        self._least_ratio = settings.number("pan_and_scan_min_ratio_to_activate", 1.2)

    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        crops = self._crops(image) if self._pans and not is_coarse else []
        pieces: list[Piece] = [f"Here is the original image {_MARGIN}" if crops else _MARGIN]
        pieces += self._framed(image)
        for index, crop in enumerate(crops):
            words = " " if index else " and here are some crops to help you see better "
            pieces += [f"{_MARGIN}{words}{_MARGIN}", *self._framed(crop)]
        return [*pieces, _MARGIN]

    def _framed(self, image: "Image") -> list[Piece]:
        return [
            self._opening,
            self.tile(self.resized(image, self._side, self._side)),
            self._closing,
        ]

    def _crops(self, image: "Image") -> list["Image"]:
        longer, shorter = max(image.size), min(image.size)
        count = min(longer // self._shortest_crop, math.floor(longer / shorter + 0.5))
        length = math.ceil(longer / min(self._most_crops, max(2, count)))
        if longer / shorter < self._least_ratio or min(length, shorter) < self._shortest_crop:
            return []
        ends = [(start, min(longer, start + length)) for start in range(0, longer, length)]
        if image.width >= image.height:
            return [image.crop((start, 0, stop, shorter)) for start, stop in ends]
        return [image.crop((0, start, shorter, stop)) for start, stop in ends]


class Gemma3Tower(SquareTower):
    def __init__(self, config: Config, tokens: int) -> None:
        """A picture becomes so many `tokens`."""
        super().__init__(config.with_defaults(hidden_size=768), is_clip=False)
        self.fold, rest = divmod(self.tile_size // self.patch_size, math.isqrt(tokens))
        if rest or self.fold**2 * tokens != self.rows:
            raise config.error(f"its patches cannot be averaged into {tokens} tokens")

    def tokens(self, width: int) -> Value:
        x = self.trace.mean_rows(self.norm(self.encode(self.embed()), "vision.post_layernorm"))
        weight = self.vector("projector.norm.weight", x.width)
        x = self.trace.norm(x, x.width, self.norms.epsilon, weight=weight)
        return self.linear(x, "projector.linear", width)

    def naming(self) -> Naming:
        return Naming(adds_one=r"^projector\.norm\.", transposed=r"^projector\.linear\.")


class Gemma3(Gemma2):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if self.pooling is None and self.config.values.get("is_causal") is False:
            self.pooling = Pooling("mean", normalizes=True)
        self._whole = config
        self._sees = self.pooling is None and sees_images(config)

    def plan(self) -> ModelPlan:
        text, config = super().plan(), self._whole
        if not self._sees:
            return without_tower(text, config, _TOWER_ALIASES)
        spellings = {key: key.replace("_index", "_id") for key in _TOKENS}
        config = config.with_aliases(**spellings).with_defaults(**_TOKENS)
        count = config.size("mm_tokens_per_image", 256)
        tower = Gemma3Tower(config.section("vision_config"), count)
        # The text model scales all of its input, and a picture's rows must stay as they are.
        tokens = tower.trace.scale(
            tower.tokens(self.shape.hidden), 1 / self.options.embedding_scale
        )
        opening = config.token("boi_token_index", self.vocabulary_size)
        closing = config.token("eoi_token_index", self.vocabulary_size)
        cut = Gemma3Processor(tower, opening, closing).cut
        images = ImageInput(opening, tower.rows, cut, config.size("image_token_index"), count)
        return tower.join(text, tokens, images, _TOWER_ALIASES, (r"^vision\.head\.",))

    def attention_style(self, is_sliding: bool) -> AttentionStyle:
        style = super().attention_style(is_sliding)
        return replace(style, mask="spans") if self._sees else style

    def read_config(self, config: Config) -> Config:
        config = config.text_part().with_defaults(
            vocab_size=262208,
            num_attention_heads=8,
            num_key_value_heads=4,
            max_position_embeddings=131072,
            rope_theta=1e6,
            rope_local_base_freq=1e4,
        )
        config = super().read_config(config)
        if not config.flag("use_bidirectional_attention", False):
            return config
        # EmbeddingGemma's window spans both sides of a token.
        return config.with_values(
            is_causal=False, sliding_window=config.size("sliding_window") // 2
        )

    def read_options(self, config: Config) -> DecoderOptions:
        period = config.size("sliding_window_pattern", 6)
        pattern = periodic_pattern(self.shape.layers, period)
        return replace(
            super().read_options(config),
            qk_norm=True,
            sliding_layers=read_sliding_layers(config, pattern),
        )

    def naming(self) -> Naming:
        return super().naming().extended(TEXT_ALIASES)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    if not config.get("sliding_window"):
        entries["layer_types"] = ["full_attention"]
    # Ollama's files leave out the scaling, which every size with a vision tower has.
    if not config["rope_scaling"] and any(name.startswith("v.") for name in header.shapes):
        entries["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return entries | attention_from_gguf(header, config, _LAYERS_OF_27B)


def _tower_from_gguf(header: ProjectorHeader) -> dict[str, Any]:
    tower, fold = header.tower, header.metadata.get("projector.scale_factor", 4)
    side = tower["image_size"] // tower["patch_size"] // fold
    return {
        "vision_config": tower,
        "mm_tokens_per_image": header.metadata.get("mm.tokens_per_image") or side**2,
        "boi_token_index": header.token("<start_of_image>"),
        "eoi_token_index": header.token("<end_of_image>"),
        "image_token_index": header.token_id("<image_soft_token>"),  # Some files lack it.
    }


def _tower_changes(header: ProjectorHeader) -> dict[str, TowerTensor]:
    view = header.tower["hidden_size"], header.text["hidden_size"]
    return {"projector.linear.weight": TowerTensor(view=view, axes=(1, 0))}


FAMILY = Family(
    Gemma3,
    model_types=("gemma3", "gemma3_text"),
    gguf=GgufLayout("gemma3", config=_from_gguf),
    projector=ProjectorLayout(
        "gemma3",
        _tower_from_gguf,
        aliases={
            r"^mm\.(mm_)?soft_emb_norm\.": "projector.norm.",
            r"^mm\.(mm_)?input_projection[._]": "projector.linear.",
        },
        changes=_tower_changes,
        architectures=("gemma3",),
    ),
)
