"""Phi-3 Vision and Phi-3.5 Vision (arXiv:2404.14219): CLIP over a picture's crops and its whole.

The crops' tokens are laid out as the picture is, and a learned separator ends each row of them.
"""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.contracts.pictures import CLIP_COLOURS, Piece, Tile
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.ops import Program, Value
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.families.phi3 import Phi3
from tokenmill.models.family import Family
from tokenmill.models.image_processor import (
    BILINEAR,
    ImageProcessor,
    Pixels,
    content_of,
    with_class_row,
)
from tokenmill.models.vision import SquareTower, sees_images, without_tower

if TYPE_CHECKING:
    from PIL.Image import Image

_ALIASES = {
    r"^(model\.)?vision_embed_tokens\.img_processor\.(vision_model\.)?": "vision.",
    r"^(model\.)?vision_embed_tokens\.(img_projection\.)?": "projector.",
    r"^projector\.0\.": "projector.linear_1.",
    r"^projector\.2\.": "projector.linear_2.",
}
_IGNORED = (r"^vision\.(encoder|post_layernorm|embeddings.position_ids)", r"^projector\.wte\.")
# The model's own code has these sizes of CLIP ViT-L/14, and only MLC LLM's config repeats them.
_CLIP = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}
_FOLD = 2
_MOST_CROPS = 64
_SEPARATORS = Tile(EncoderInput("separators", tokens=[0, 1], out_rows=range(2)), b"separators")
_END_OF_ROW, _END_OF_CROPS = (replace(_SEPARATORS, rows=range(row, row + 1)) for row in range(2))


class Phi3VProcessor(ImageProcessor):
    """Scales a picture to fill as many crops as are allowed, and pads its shorter side in white."""

    defaults = CLIP_COLOURS | {"resample": BILINEAR}

    def __init__(self, tower: SquareTower) -> None:
        super().__init__(tower.config, tower.patch_size, _FOLD)
        self._side = tower.tile_size
        self._row_tokens, rest = divmod(self._side, _FOLD * tower.patch_size)
        if rest:
            raise tower.config.error("image_size must be a multiple of two patches")
        if (crops := self.settings.size("num_crops", 1)) > _MOST_CROPS:
            raise self.settings.error(f"num_crops is {crops}; the limit is {_MOST_CROPS}")
        allowed = tower.config.overrides.max_image_tokens // self._row_tokens**2 - 1
        self._most_crops = max(1, min(crops, allowed))

    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        image, side = self._in_whole_crops(image, 1 if is_coarse else self._most_crops), self._side
        pieces: list[Piece] = []
        for top in range(0, image.height, side):
            boxes = [(left, top, left + side, top + side) for left in range(0, image.width, side)]
            pieces += self._side_by_side([self.tile(image.crop(box)) for box in boxes])
        return [*pieces, _END_OF_CROPS, *self._side_by_side([self._overview(image)])]

    def _in_whole_crops(self, image: "Image", most: int) -> "Image":
        from PIL.Image import Transpose, new  # Pillow is slow to import.

        if image.width < image.height:
            wide = self._in_whole_crops(image.transpose(Transpose.TRANSPOSE), most)
            return wide.transpose(Transpose.TRANSPOSE)
        ratio, side = image.width / image.height, self._side
        columns = max(own for own in range(1, most + 1) if own * math.ceil(own / ratio) <= most)
        width, height = columns * side, max(1, int(columns * side / ratio))
        padded = new("RGB", (width, math.ceil(height / side) * side), "white")
        padded.paste(self.resized(image, width, height), (0, (padded.height - height) // 2))
        return padded

    def _side_by_side(self, tiles: list[Tile]) -> list[Piece]:
        tiles, count = list(map(with_class_row, tiles)), self._row_tokens
        pieces: list[Piece] = []
        for start in range(0, count**2, count):
            pieces += [replace(tile, rows=range(start, start + count)) for tile in tiles]
            pieces.append(_END_OF_ROW)
        return pieces

    def _overview(self, image: "Image") -> Tile:
        """The whole picture as one tile. It is scaled in floats, so Pillow cannot do it."""
        corner, pixels = image.crop((0, 0, self._side, self._side)), np.asarray(image)
        features = partial(self._scaled_patches, pixels, self.patch_grid(corner))
        return Tile(replace(self.tile(corner).encoder_input, features=features), content_of(pixels))

    def _scaled_patches(self, pixels: Pixels, grid: I32) -> F32:
        size, values = self.patch_size, self.normalized(pixels)
        for axis in range(2):
            values = _bicubic(values.swapaxes(0, axis), self._side).swapaxes(0, axis)
        count = self._side // size
        chosen = values.reshape(count, size, count, size, 3)[grid[:, 0], :, grid[:, 1]]
        return chosen.transpose(0, 3, 1, 2).reshape(len(grid), -1)


def _bicubic(values: F32, length: int) -> F32:
    """Resamples the first of three axes as torch does: Keys' kernel with a = -0.75, not widened."""
    centers = (np.arange(length) + 0.5) * len(values) / length - 0.5
    result = np.zeros((length, *values.shape[1:]), np.float32)
    for offset in range(-1, 3):
        sources = np.floor(centers).astype(np.intp) + offset
        x = abs(centers - sources)
        weights = np.where(x <= 1, (1.25 * x - 2.25) * x**2 + 1, -0.75 * (x - 1) * (x - 2) ** 2)
        result += weights.astype(np.float32)[:, None, None] * values.take(sources, 0, mode="clip")
    return result


class Phi3V(Phi3):
    def plan(self) -> ModelPlan:
        text, config = replace(super().plan(), chat_needs_bos=True), self.config
        if "img_processor" in config:
            config = config.with_defaults(vision_config={})
        if not sees_images(config):
            return without_tower(text, config, _ALIASES)
        tower = SquareTower(config.section("vision_config").with_defaults(**_CLIP), is_clip=True)
        config.section("embd_layer").refuse("hd_transform_order", unless="sub_glb")
        features = config.section("img_processor").with_defaults(layer_idx=-2)
        trace = tower.trace
        x = tower.encode(tower.embed(), tower.layers_before(features, "layer_idx"))
        vision = self._projected(tower, trace.output_rows(x, _FOLD**2))
        rows = {"projector.sub_GN": 1, "projector.glb_GN": 1}
        x = trace.embed(trace.weight(rows, _FOLD**2 * tower.hidden, "exact"))
        programs = {"vision": vision, "separators": self._projected(tower, trace.output_rows(x))}
        images = ImageInput(None, tower.rows, Phi3VProcessor(tower).cut, marker="{}\n")
        return tower.join(text, programs, images, _ALIASES, _IGNORED)

    def _projected(self, tower: SquareTower, x: Value) -> Program:
        x = tower.linear(x, "projector.linear_1", self.shape.hidden, has_bias=True)
        x = tower.trace.activate(x, "gelu")
        return tower.trace.program(tower.linear(x, "projector.linear_2", x.width, has_bias=True))


FAMILY = Family(Phi3V, model_types=("phi3_v",))
