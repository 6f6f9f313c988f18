"""Pictures for a model that runs through transformers, and so brings its own image processor."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from tokenmill.contracts.pictures import Cut, Piece, Tile
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.ir.arrays import F32


def as_one_row(pixel_values: Callable[[Image.Image], F32]) -> Cut:
    """The encoder gets one row, of the height, the width and the pixels."""

    def cut(image: Image.Image, is_coarse: bool) -> list[Piece]:
        values = pixel_values(image)
        row = np.concatenate([values.shape[1:], values.ravel()], dtype=np.float32)[None]
        return [Tile(EncoderInput("encoder", [-1], range(1), features=lambda: row), row.tobytes())]

    return cut
