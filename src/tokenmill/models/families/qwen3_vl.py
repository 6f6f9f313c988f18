"""Qwen3-VL (arXiv:2511.21631): Qwen3, and a tower whose middle layers feed the decoder's first.

That is DeepStack (arXiv:2406.04334). Qwen3.5 has the same tower without it.
"""

import math
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tokenmill.contracts.pictures import Tile
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.input import Input
from tokenmill.models.config import Config
from tokenmill.models.families.qwen3 import Qwen3
from tokenmill.models.family import Family
from tokenmill.models.layers import NormStyle, read_activation
from tokenmill.models.qwen_vision import (
    NORM_EPSILON,
    QwenProcessor,
    QwenTower,
    QwenVisionDecoder,
    text_config,
)
from tokenmill.models.qwen_vision_gguf import QWEN3_PROJECTOR, text_layout
from tokenmill.models.vision import TowerOptions

if TYPE_CHECKING:
    from PIL.Image import Image

_CORNER_WEIGHTS = "corner weights"


class Qwen3Processor(QwenProcessor):
    def __init__(self, tower: "Qwen3Tower", width: int) -> None:
        super().__init__(tower)
        self._table_side = tower.table_side
        self._deepstack_width = len(tower.deepstack_layers) * width

    def whole_tile(self, image: "Image") -> Tile:
        """The square table of positions is stretched over the picture, by bilinear interpolation.

        A patch's position is the upper left of the four entries around it.
        """
        grid, side = self.patch_grid(image), self._table_side
        places = grid * (side - 1) / np.maximum(1, grid.max(axis=0))
        corners = np.minimum(places.astype(np.int32), side - 2)
        down, right = (places - corners).T
        weights = [row * column for row in (1 - down, down) for column in (1 - right, right)]
        tile = self.tile(
            image,
            grid,
            positions=(corners[:, 0] * side + corners[:, 1]).tolist(),
            inputs={_CORNER_WEIGHTS: np.stack(weights, axis=1).astype(np.float32)},
        )
        encoder_input = replace(tile.encoder_input, deepstack_width=self._deepstack_width)
        return replace(tile, encoder_input=encoder_input)


class Qwen3Tower(QwenTower):
    has_deepstack: ClassVar[bool] = True

    def __init__(self, config: Config) -> None:
        config = config.with_defaults(patch_size=16, deepstack_visual_indexes=[8, 16, 24])
        function = read_activation(config, "hidden_act", "gelu_pytorch_tanh")
        super().__init__(config, TowerOptions(NormStyle(NORM_EPSILON, layer_norm=True), function))
        if self.has_deepstack:
            self.deepstack_layers = config.whole_numbers("deepstack_visual_indexes")
        if not all(index < self.layers for index in self.deepstack_layers):
            raise config.error("deepstack_visual_indexes must be layers of the tower")
        self._table_rows = config.size("num_position_embeddings", 2304)
        self.table_side = math.isqrt(self._table_rows)
        if self.table_side < 2:
            raise config.error("num_position_embeddings must be at least 4")

    def processor(self, width: int) -> QwenProcessor:
        return Qwen3Processor(self, width)

    def tokens(self, width: int) -> Value:
        x, deepstack = self.trace.add(self.embed(has_bias=True), self._positions()), []
        for index in range(self.layers):
            x = self.encode(x, [index])
            if index in self.deepstack_layers:
                name = f"projector.deepstack.{self.deepstack_layers.index(index)}"
                normed = self.norm(self.merged(x), f"{name}.norm")
                deepstack.append(self.projected(normed, name, width))
        merged = self.merged(self.norm(x, "vision.post_layernorm"))
        parts = [self.projected(merged, "projector", width), *deepstack]
        return reduce(lambda left, right: self.trace.emit(Concatenate(left, right)), parts)

    def _positions(self) -> Value:
        trace, side = self.trace, self.table_side
        name = "vision.embeddings.position_embedding"
        table = self.embedding_table(name, self._table_rows, self.hidden)
        weights = trace.emit(Input(_CORNER_WEIGHTS, 4)).split(1, 1, 1, 1)
        corners = (
            trace.multiply(trace.embed(table, "positions", offset), weight)
            for offset, weight in zip((0, 1, side, side + 1), weights, strict=True)
        )
        return reduce(trace.add, corners)


class Qwen3Vl(QwenVisionDecoder, Qwen3):
    usual_sections = (24, 20, 20)

    def tower(self, config: Config) -> QwenTower:
        return Qwen3Tower(config)

    def read_config(self, config: Config) -> Config:
        return super().read_config(text_config(config).with_defaults(rope_theta=500_000))


FAMILY = Family(
    Qwen3Vl,
    model_types=("qwen3_vl", "qwen3_vl_text"),
    gguf=text_layout("qwen3vl"),
    projector=QWEN3_PROJECTOR,
)
