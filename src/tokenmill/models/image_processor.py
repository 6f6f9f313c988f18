"""What the families' image processors share: their settings, and the step from pixels to patches.

Pillow is slow to import, so a processor uses only the methods of the image that it is given.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.pictures import Piece, Tile
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.ir.arrays import F32, I32
from tokenmill.models.config import Config

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]
"""[height, width, channel]"""

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
"""Pillow's filters, by the numbers that `resample` has in preprocessor_config.json."""
_LAST_FILTER = 5
_LONGEST_SIDE = 4096


class ImageProcessor(ABC):
    """A family overrides `cut`, which resizes or crops a picture and calls `tile`."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The settings that transformers' class has where preprocessor_config.json names none."""
    has_channels_last: ClassVar[bool] = False
    """Whether a patch is [y, x, channel], and not [channel, y, x] as a convolution reads it."""

    def __init__(self, config: Config, patch_size: int, fold: int = 1) -> None:
        """`fold` is the side of the squares of patches that become one token."""
        overrides = config.overrides
        settings = Config(overrides.image_settings, overrides.image_origin)
        usual = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": BICUBIC}
        self.settings = settings.with_defaults(**self.defaults).with_defaults(**usual)
        self.patch_size, self.fold = patch_size, fold
        self._filter = self.settings.values["resample"]
        if type(self._filter) is not int or not 0 <= self._filter <= _LAST_FILTER:
            raise settings.error(f"resample must be a filter of Pillow, not {self._filter!r}")
        self.mean = self._for_each_channel("image_mean")
        self._scale, self._offset = self._read_normalization()

    @abstractmethod
    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        """What replaces the picture's placeholder. `is_coarse` says that `detail` is low."""

    def side(self, key: str) -> int:
        """A length in pixels under the setting `size`, such as "longest_edge"."""
        if (side := self.settings.section("size").size(key)) > _LONGEST_SIDE:
            raise self.settings.error(f"size has a {key} of {side}; the limit is {_LONGEST_SIDE}")
        return side

    def resized(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self._filter)

    def patch_grid(self, image: "Image") -> I32:
        """[patches, (row, column)], in an order in which the patches of each token adjoin."""
        rows, columns = image.height // self.patch_size, image.width // self.patch_size
        grid: I32 = np.moveaxis(np.indices((rows, columns), np.int32), 0, -1)
        squares = grid.reshape(-1, self.fold, columns // self.fold, self.fold, 2)
        return squares.swapaxes(1, 2).reshape(-1, 2)

    def tile(
        self,
        image: "Image",
        grid: I32 | None = None,
        *,
        out_rows: Sequence[int] | None = None,
        positions: Sequence[int] | None = None,
        token_types: Sequence[int] | None = None,
        inputs: Mapping[str, F32 | I32] | None = None,
    ) -> Tile:
        """The tower gets a row for each patch of `grid`, and `grid` as the input of that name.

        By default a token is read at the first patch of each square, and a patch's position is its
        index in the image, row by row.
        """
        pixels = np.asarray(image)
        grid = self.patch_grid(image) if grid is None else grid
        if positions is None:
            positions = (grid[:, 0] * (image.width // self.patch_size) + grid[:, 1]).tolist()
        encoder_input = EncoderInput(
            program="vision",
            tokens=[-1] * len(grid),
            out_rows=range(0, len(grid), self.fold**2) if out_rows is None else out_rows,
            token_types=token_types,
            positions=positions,
            features=partial(self.patches, pixels, grid),
            inputs={"grid": grid, **(inputs or {})},
        )
        return Tile(encoder_input, content_of(pixels))

    def patches(self, pixels: Pixels, grid: I32) -> F32:
        """The normalized values of the patches that `grid` names: [patches, 3 * patch_size**2]."""
        size = self.patch_size
        rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
        whole = pixels[: rows * size, : columns * size].reshape(rows, size, columns, size, 3)
        chosen = whole[grid[:, 0], :, grid[:, 1]]
        return self.normalized(chosen, 3 if self.has_channels_last else 1).reshape(len(grid), -1)

    def normalized(self, pixels: Pixels, axis: int = -1) -> F32:
        """The tower's values for these pixels, with their channels moved to `axis`."""
        moved = np.ascontiguousarray(np.moveaxis(pixels, -1, axis))
        by_channel = (3,) + (1,) * (moved.ndim - 1 - axis % moved.ndim)
        values: F32 = moved * self._scale.reshape(by_channel)
        values += self._offset.reshape(by_channel)
        return values

    def _read_normalization(self) -> tuple[F32, F32]:
        """For each channel, a byte times the first plus the second is what the tower gets."""
        settings, scale, offset = self.settings, np.ones(3), np.zeros(3)
        if settings.flag("do_rescale", True):
            scale *= settings.number("rescale_factor", 1 / 255)
        if settings.flag("do_normalize", True):
            spread = self._for_each_channel("image_std")
            if spread.min() <= 0:
                raise settings.error("image_std must be positive")
            scale, offset = scale / spread, -self.mean / spread
        return scale.astype(np.float32), offset.astype(np.float32)

    def _for_each_channel(self, key: str) -> NDArray[np.float64]:
        given = self.settings.values[key]
        values = given if isinstance(given, list | tuple) else [given] * 3
        are_numbers = all(type(value) in (int, float) and abs(value) < 2**31 for value in values)
        if len(values) != 3 or not are_numbers:
            raise self.settings.error(f"{key} must be a list of 3 numbers")
        return np.array(values, np.float64)


def content_of(pixels: Pixels) -> bytes:
    """The shape counts too, since a wide and a tall picture of one colour have the same bytes."""
    return np.array(pixels.shape, "<i4").tobytes() + pixels.tobytes()


def with_longest_side(image: "Image", longest: int) -> tuple[int, int]:
    """The width and height of the image when scaled so. The shorter side is rounded up to even."""
    # In floats and in this order, so that the edge cases round as they did in training.
    ratio = image.width / image.height
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (longest, shorter) if ratio >= 1 else (shorter, longest)


def with_class_row(tile: Tile, keeps_it: bool = False) -> Tile:
    """The tile as CLIP takes it: after a row for the class token, which one more column marks."""
    given = tile.encoder_input

    def features() -> F32:
        assert given.features is not None
        rows = np.pad(given.features(), [(1, 0), (0, 1)])
        rows[0, -1] = 1
        return rows

    encoder_input = EncoderInput(
        program=given.program,
        tokens=[-1, *given.tokens],
        out_rows=[0] * keeps_it + [row + 1 for row in given.out_rows],
        positions=[0, *(position + 1 for position in given.positions or ())],
        features=features,
    )
    return Tile(encoder_input, tile.content)
