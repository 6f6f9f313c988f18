"""Qwen2.5-VL (arXiv:2502.13923): Qwen2, and a tower that mostly attends within windows."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.contracts.pictures import Tile
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.models.config import Config
from tokenmill.models.families.qwen2 import Qwen2
from tokenmill.models.family import Family
from tokenmill.models.layers import NormStyle, read_activation
from tokenmill.models.qwen_vision import (
    NORM_EPSILON,
    QwenProcessor,
    QwenTower,
    QwenVisionDecoder,
)
from tokenmill.models.qwen_vision_gguf import QWEN2_5_PROJECTOR, text_layout
from tokenmill.models.vision import TowerOptions

if TYPE_CHECKING:
    from PIL.Image import Image


class WindowedProcessor(QwenProcessor):
    def __init__(self, tower: "WindowedTower") -> None:
        super().__init__(tower)
        self._window = tower.window

    def whole_tile(self, image: "Image") -> Tile:
        """The patches go window by window, and their token type is their window's number."""
        grid = self.patch_grid(image)
        rows, columns = (grid // self._window).T
        windows = rows * (columns.max() + 1) + columns
        order = np.argsort(windows, kind="stable")
        # The tokens are read row by row, wherever their first patches have gone.
        out_rows = np.argsort(order)[:: self.fold**2]
        return self.tile(
            image, grid[order], out_rows=out_rows.tolist(), token_types=windows[order].tolist()
        )


class WindowedTower(QwenTower):
    def __init__(self, config: Config) -> None:
        config = config.with_defaults(patch_size=14, fullatt_block_indexes=[7, 15, 23, 31])
        function = read_activation(config, "hidden_act", "silu")
        super().__init__(config, TowerOptions(NormStyle(NORM_EPSILON), function, gated_mlp=True))
        self._full_layers = config.whole_numbers("fullatt_block_indexes")
        self.window = config.size("window_size", 112) // self.fold // self.patch_size * self.fold
        """A window's side, in patches."""
        if not self.window:
            raise config.error("window_size is smaller than a token")

    def processor(self, width: int) -> QwenProcessor:
        return WindowedProcessor(self)

    def tokens(self, width: int) -> Value:
        x = self.norm(self.encode(self.embed(has_bias=False)), "vision.post_layernorm")
        return self.projected(self.merged(x), "projector", width)

    def attention_style(self, index: int) -> AttentionStyle:
        style = super().attention_style(index)
        return style if index in self._full_layers else replace(style, mask="windows")


class Qwen25Vl(QwenVisionDecoder, Qwen2):
    usual_sections = (16, 24, 24)
    interleaves_axes = False

    def tower(self, config: Config) -> QwenTower:
        return WindowedTower(config)

    def read_config(self, config: Config) -> Config:
        text = config.text_part().with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
        if config.flag("tie_word_embeddings", False):  # Either of the configs may say so.
            text = text.with_values(tie_word_embeddings=True)
        return super().read_config(text)


FAMILY = Family(
    Qwen25Vl,
    model_types=("qwen2_5_vl", "qwen2_5_vl_text"),
    gguf=text_layout("qwen2vl", "qwen25vl"),
    projector=QWEN2_5_PROJECTOR,
)
