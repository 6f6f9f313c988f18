"""What Qwen's vision models share: pictures of any shape, patch merging, and M-RoPE.

Qwen2-VL (arXiv:2409.12191) introduced all three.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tokenmill.contracts.pictures import CLIP_COLOURS, Piece, Tile
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.input import DEEPSTACK, POSITION_AXES, Input
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.image_processor import ImageProcessor, Pixels
from tokenmill.models.rope import rope_settings
from tokenmill.models.vision import TowerOptions, VisionTower, sees_images, without_tower

if TYPE_CHECKING:
    from PIL.Image import Image

NORM_EPSILON = 1e-6
_IMAGE_PAD = 151655
_COARSE_TOKENS = 256
# The most that a picture's longer side may exceed its shorter one.
_ASPECT_RATIO = 200
_ALIASES = {
    r"^(model\.)?language_model\.": "model.",
    r"^(model\.)?visual\.": "vision.",
    r"^vision\.patch_embed\.proj\.": "vision.embeddings.patch_embedding.",
    r"^vision\.pos_embed\.": "vision.embeddings.position_embedding.",
    r"^vision\.blocks\.": "vision.encoder.layers.",
    r"^(vision\.encoder\.layers\.\d+)\.norm": r"\1.layer_norm",
    r"^(vision\..*)\.attn\.proj\.": r"\1.self_attn.o_proj.",
    r"^(vision\..*)\.attn\.": r"\1.self_attn.",
    r"^(vision\..*)\.(linear_fc1|mlp\.0)\.": r"\1.up_proj.",
    r"^(vision\..*)\.(linear_fc2|mlp\.2)\.": r"\1.down_proj.",
    r"^vision\.merger\.(ln_q|norm)\.": "vision.post_layernorm.",
    r"^vision\.merger\.": "projector.",
    r"^vision\.deepstack_merger_list\.": "projector.deepstack.",
}


class QwenProcessor(ImageProcessor):
    """The whole picture as one tile, resized as little as may be to whole tokens."""

    defaults = CLIP_COLOURS

    def __init__(self, tower: "QwenTower") -> None:
        super().__init__(tower.config, tower.patch_size, tower.fold)
        self._frames = tower.frames
        self._side = tower.patch_size * tower.fold
        """Of a token, in pixels."""
        self._fewest_pixels = self._read_pixels("min_pixels", "shortest_edge", 56 * 56)
        self._most_pixels = self._read_pixels("max_pixels", "longest_edge", 28 * 28 * 1280)
        # Rounding a narrow picture's sides up may pass the setting, by less than this.
        tokens = -(-max(self._fewest_pixels, self._most_pixels) // self._side**2)
        tokens += 2 * math.isqrt(_ASPECT_RATIO * tokens) + 2
        self.most_tokens = min(tokens, tower.config.overrides.max_image_tokens)

    @abstractmethod
    def whole_tile(self, image: "Image") -> Tile:
        """The tower's input for a picture whose sides are whole tokens."""

    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        limit = min(self.most_tokens, _COARSE_TOKENS) if is_coarse else self.most_tokens
        rows, columns = self._token_grid(image.height, image.width, limit)
        tile = self.whole_tile(self.resized(image, columns * self._side, rows * self._side))
        return [replace(tile, grid=(rows, columns))]

    def patches(self, pixels: Pixels, grid: I32) -> F32:
        """The tower reads video, so each channel of a patch stands once for each frame."""
        channels = super().patches(pixels, grid).reshape(len(grid), 3, 1, -1)
        return channels.repeat(self._frames, axis=2).reshape(len(grid), -1)

    def _read_pixels(self, key: str, size_key: str, default: int) -> int:
        size = self.settings.section("size")
        return self.settings.size(key, size.size(size_key, size.size(key, default)))

    def _token_grid(self, height: int, width: int, limit: int) -> tuple[int, int]:
        """The rows and columns of transformers' `smart_resize`, in at most `limit` tokens."""
        side = self._side
        most = min(self._most_pixels, limit * side**2)
        fewest = min(self._fewest_pixels, limit * side**2)
        rows, columns = round(height / side), round(width / side)
        # In floats and in this order, so that the edge cases round as they did in training.
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(own / shrink / side)) for own in (height, width))
        elif rows * columns * side**2 < fewest:
            growth = math.sqrt(fewest / (height * width))
            rows, columns = (math.ceil(own * growth / side) for own in (height, width))
        if rows * columns <= limit:
            return rows, columns
        shorter = min(rows, columns, math.isqrt(limit))
        return (shorter, limit // shorter) if rows <= columns else (limit // shorter, shorter)


class QwenTower(VisionTower, ABC):
    """A ViT with 2-D RoPE, after which an MLP makes one token of each square of patches."""

    def __init__(self, config: Config, options: TowerOptions) -> None:
        config = config.with_aliases(
            num_hidden_layers="depth", num_attention_heads="num_heads", num_channels="in_channels"
        )
        super().__init__(config.with_defaults(num_attention_heads=16), options)
        self.patch_size = config.size("patch_size")
        self.fold = config.size("spatial_merge_size", 2)
        self.frames = config.size("temporal_patch_size", 2)
        self.deepstack_layers: tuple[int, ...] = ()
        """After each of these, the hidden states go to a layer of the decoder too."""

    @abstractmethod
    def processor(self, width: int) -> QwenProcessor:
        """`width` is the decoder's hidden size."""

    @abstractmethod
    def tokens(self, width: int) -> Value:
        """Traces the tower: [tokens, width], and as many columns more for each DeepStack layer."""

    def embed(self, has_bias: bool) -> Value:
        frequencies = self.rope_frequencies(self.head_size // 2)
        self.use_rope(frequencies, frequencies)
        patches = self.trace.features(3 * self.frames * self.patch_size**2)
        return self.embed_patches(patches, has_bias)

    def merged(self, x: Value) -> Value:
        """From [patches, hidden] to a row for each token, with its patches side by side."""
        return self.trace.output_rows(x, span=self.fold**2)

    def projected(self, merged: Value, name: str, width: int) -> Value:
        hidden = self.linear(merged, f"{name}.up_proj", merged.width, has_bias=True)
        return self.linear(self.trace.activate(hidden, "gelu"), f"{name}.down_proj", width, True)

    def naming(self) -> Naming:
        widths = dict.fromkeys(("q_proj", "k_proj", "v_proj"), self.hidden)
        return Naming(fusions=fused("qkv", widths))


def text_config(config: Config) -> Config:
    """The decoder's section. In Qwen3-VL the outer config decides whether the head is tied."""
    is_tied = config.values.get("tie_word_embeddings")
    return config.text_part().with_values(tie_word_embeddings=is_tied)


class QwenVisionDecoder(Decoder):
    """The first base class of a Qwen decoder that may have a tower. Without one it adds nothing."""

    usual_sections: ClassVar[tuple[int, int, int]]
    """How many of RoPE's frequencies turn with the time, the height and the width."""
    interleaves_axes: ClassVar[bool] = True
    """Whether the axes take the frequencies in turns, and not in three runs."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._outer = config.with_defaults(image_token_id=_IMAGE_PAD)
        self._tower: QwenTower | None = None
        self._axis_rotations: dict[bool, Value] = {}
        self._positions: Value | None = None
        self._deepstack: list[Value] = []

    @abstractmethod
    def tower(self, config: Config) -> QwenTower | None:
        """From the section `vision_config`. None where only the text model is run."""

    def plan(self) -> ModelPlan:
        outer = self._outer
        if self.pooling is None and sees_images(outer):
            self._tower = self.tower(outer.section("vision_config"))
        if (tower := self._tower) is None:
            return without_tower(super().plan(), outer, _ALIASES)
        text, processor = super().plan(), tower.processor(self.shape.hidden)
        token = outer.token("image_token_id", text.vocabulary_size)
        images = ImageInput(
            token,
            rows=processor.most_tokens * tower.fold**2,
            cut=processor.cut,
            marker="<|vision_start|>{}<|vision_end|>",
        )
        return tower.join(text, tower.tokens(self.shape.hidden), images, _ALIASES)

    def embed(self) -> Value:
        x = super().embed()
        if self._tower is not None:
            self._positions = self.trace.emit(Input(POSITION_AXES, 3, "i32", default="positions"))
            if count := len(self._tower.deepstack_layers):
                rows = self.trace.emit(Input(DEEPSTACK, count * x.width, default="zeros"))
                self._deepstack = rows.split(*[x.width] * count)
        return x

    def layer(self, x: Value, index: int) -> Value:
        x = super().layer(x, index)
        if index >= len(self._deepstack):
            return x
        return self.trace.add(x, *self.keep_output_rows(index, self._deepstack[index]))

    def rotation(self, is_sliding: bool) -> Value:
        if self._positions is None:
            return super().rotation(is_sliding)
        if is_sliding not in self._axis_rotations:
            rope = self.rope(is_sliding)
            frequencies, axes = tuple(rope.frequencies.tolist()), self._axes(len(rope.frequencies))
            rotation = Rotation(frequencies, rope.scale, self._positions, axes)
            self._axis_rotations[is_sliding] = self.trace.emit(rotation)
        return self._axis_rotations[is_sliding]

    def _axes(self, frequencies: int) -> tuple[int, ...]:
        """The axis of each frequency."""
        sections: tuple[int, ...] = self.usual_sections
        # A rope_scaling that was added by hand may leave the sections under rope_parameters.
        for settings in (self.config.section("rope_parameters"), rope_settings(self.config)[1]):
            if "mrope_section" in settings:
                sections = settings.whole_numbers("mrope_section", least=3)[:3]
        if self.interleaves_axes:
            return tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(frequencies))
        if sum(sections) != frequencies:
            raise self.config.error(f"mrope_section must add up to {frequencies}")
        return tuple(np.arange(3).repeat(sections).tolist())
