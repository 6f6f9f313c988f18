"""What an image processor makes of a picture: inputs for a vision tower, and text around them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.contracts.prompt import EncoderInput

if TYPE_CHECKING:
    from PIL.Image import Image

CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
"""How CLIP normalizes pixels, under the keys of preprocessor_config.json."""
KEPT_PICTURE_BYTES = 64 * 2**20
"""Of recent pictures, a model keeps so many bytes of pixels, and as many of its tower's outputs."""


@dataclass(frozen=True)
class Tile:
    """One input of a tower: a whole picture, or a crop of it."""

    encoder_input: EncoderInput
    content: bytes
    """All that decides the tower's output. The prefix cache knows the tile by its digest."""
    rows: range | None = None
    """Which of the output rows stand at this place of the prompt. None is all of them.

    Tiles that share one `encoder_input` are encoded once, so other pieces may lie between rows.
    """
    grid: tuple[int, int] | None = None
    """The height and width in tokens, for a model that has positions on several axes."""


Piece = str | int | Tile
"""A text to tokenize, a token, or rows of the tower. A text at either end joins the prompt's."""

Cut = Callable[["Image", bool], list[Piece]]
"""Takes an RGB image and whether `detail` is low, and returns what replaces its placeholder."""
