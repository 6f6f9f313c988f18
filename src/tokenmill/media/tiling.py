"""Cuts a picture into the square tiles that a vision tower takes, as its processor would."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ImageInput
from tokenmill.media.decoding import MAX_IMAGE_PIXELS

_Side = Annotated[int, Field(gt=0, le=4096)]
_Spread = Annotated[FiniteFloat, Field(gt=0)]
_AROUND = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tile:
    encoder_input: EncoderInput
    content: bytes


Cut = Callable[[Image.Image, bool], list[str | Tile]]
"""Takes an image and whether `detail` is low, and returns its tiles and the text around them."""


class _Settings(BaseModel):
    image_mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    image_std: tuple[_Spread, _Spread, _Spread]
    size: dict[str, _Side | None] | _Side
    resample: Image.Resampling = Image.Resampling.BICUBIC
    rescale_factor: FiniteFloat = 1 / 255
    do_rescale: bool = True
    do_normalize: bool = True
    do_resize: bool = True
    do_pad: bool | None = False
    do_image_splitting: bool = True


class Tiler:
    def __init__(self, images: ImageInput, settings: Mapping[str, Any], origin: str) -> None:
        self._images = images
        self._side = images.tile_size
        try:
            self._settings = _Settings.model_validate(settings)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ModelLoadError(f"{origin}: {problem['loc'][0]}: {problem['msg']}.") from None
        size = self._settings.size
        self._size = {"shortest_edge": size} if isinstance(size, int) else size
        if images.layout == "idefics3" and not self._size.get("longest_edge"):
            raise ModelLoadError(f"{origin}: size needs longest_edge.")

    def cut(self, image: Image.Image, is_coarse: bool) -> list[str | Tile]:
        if self._images.layout == "llava":
            return [self._tile(self._middle_square(image))]
        if self._settings.do_resize:
            image = self._resized(image, *_with_longest(image, self._size["longest_edge"] or 0))
        pieces: list[str | Tile] = []
        text = ""
        if self._settings.do_image_splitting and not is_coarse:
            image = self._resized(image, *_in_whole_tiles(image, self._side))
            side, is_split = self._side, max(image.size) > self._side
            for row in range(image.height // side if is_split else 0):
                for column in range(image.width // side):
                    box = (column * side, row * side, (column + 1) * side, (row + 1) * side)
                    pieces += [
                        f"{text}{_AROUND}<row_{row + 1}_col_{column + 1}>",
                        self._tile(image.crop(box)),
                    ]
                    text = ""
                text = "\n"
        whole = self._tile(self._resized(image, self._side, self._side))
        return [*pieces, f"{2 * text}{_AROUND}<global-img>", whole, _AROUND]

    def _middle_square(self, image: Image.Image) -> Image.Image:
        if self._settings.do_pad:
            image = self._padded(image)
        if not (shortest := self._size.get("shortest_edge")):
            return self._resized(image, self._side, self._side)
        image = self._resized(image, *(shortest * side // min(image.size) for side in image.size))
        left, top = ((side - self._side) // 2 for side in image.size)
        return image.crop((left, top, left + self._side, top + self._side))

    def _padded(self, image: Image.Image) -> Image.Image:
        # The square around a narrow strip has up to 200 times its pixels.
        if max(image.size) > (longest := math.isqrt(MAX_IMAGE_PIXELS)):
            image = self._resized(image, *_with_longest(image, longest))
        side = max(image.size)
        colour = tuple(int(255 * mean) for mean in self._settings.image_mean)
        padded = Image.new("RGB", (side, side), colour)
        padded.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return padded

    def _resized(self, image: Image.Image, width: int, height: int) -> Image.Image:
        return image.resize((width, height), self._settings.resample)

    def _tile(self, image: Image.Image) -> Tile:
        images, pixels = self._images, np.asarray(image)
        patch_positions = self._patch_order() + images.has_class_row
        positions = [0] * images.has_class_row + patch_positions.tolist()
        first = int(images.has_class_row and not images.keeps_class_row)
        outputs = range(first, images.rows, images.fold**2)
        encoder_input = EncoderInput(
            "vision", [-1] * images.rows, outputs, None, positions, partial(self._rows, pixels)
        )
        return Tile(encoder_input, pixels.tobytes())

    def _patch_order(self) -> NDArray[np.intp]:
        """The order of a tile's patches, in which those that are shuffled into one token adjoin."""
        count, fold = self._side // self._images.patch_size, self._images.fold
        squares = np.arange(count**2).reshape(-1, fold, count // fold, fold)
        return squares.transpose(0, 2, 1, 3).ravel()

    def _rows(self, pixels: NDArray[np.uint8]) -> F32:
        settings, size = self._settings, self._images.patch_size
        count = self._side // size
        factor = settings.rescale_factor if settings.do_rescale else 1.0
        values = pixels[: count * size, : count * size] * factor
        if settings.do_normalize:
            values = (values - settings.image_mean) / settings.image_std
        grid = values.reshape(count, size, count, size, 3)
        patches = grid.transpose(0, 2, 4, 1, 3).reshape(count**2, -1)
        rows = patches[self._patch_order()].astype(np.float32)
        if self._images.has_class_row:
            rows = np.pad(rows, [(1, 0), (0, 1)])
            rows[0, -1] = 1
        return rows


def _scaled(
    image: Image.Image, longer: int, round_shorter: Callable[[int], int]
) -> tuple[int, int]:
    # In floats and in this order, so that the edge cases round as they did in training.
    ratio = image.width / image.height
    if image.width >= image.height:
        return longer, max(1, round_shorter(int(longer / ratio)))
    return max(1, round_shorter(int(longer * ratio))), longer


def _with_longest(image: Image.Image, longest: int) -> tuple[int, int]:
    return _scaled(image, longest, lambda side: side + side % 2)


def _in_whole_tiles(image: Image.Image, tile: int) -> tuple[int, int]:
    def whole(side: int) -> int:
        return max(1, math.ceil(side / tile)) * tile

    return _scaled(image, whole(max(image.size)), whole)


def as_one_row(pixel_values: Callable[[Image.Image], F32]) -> Cut:
    """A `Cut` for a model with its own image processor: one row of height, width and pixels."""

    def cut(image: Image.Image, is_coarse: bool) -> list[str | Tile]:
        values = pixel_values(image)
        row = np.concatenate([values.shape[1:], values.ravel()], dtype=np.float32)[None]
        return [Tile(EncoderInput("encoder", [-1], range(1), features=lambda: row), row.tobytes())]

    return cut
