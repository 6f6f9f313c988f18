"""Idefics3 (arXiv:2408.12637): tiles go through SigLIP, and a square of patches becomes a token."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from tokenmill.contracts.layouts import ProjectorHeader, ProjectorLayout
from tokenmill.contracts.pictures import Piece
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.image_processor import LANCZOS, ImageProcessor, with_longest_side
from tokenmill.models.layers import Model
from tokenmill.models.vision import SquareTower, plan_text_model, sees_images, without_tower

if TYPE_CHECKING:
    from PIL.Image import Image

_ALIASES = {
    r"^model\.text_model\.": "model.",
    r"^model\.vision_model\.": "vision.",
    r"^model\.connector\.modality_projection\.": "projector.",
}
_AROUND = "<fake_token_around_image>"


class Idefics3Processor(ImageProcessor):
    """Tiles row by row, each after a token that says where it lies, and then the whole picture."""

    defaults: ClassVar[dict[str, Any]] = {"resample": LANCZOS, "size": {"longest_edge": 1456}}

    def __init__(self, tower: SquareTower, fold: int) -> None:
        super().__init__(tower.config, tower.patch_size, fold)
        self._side = tower.tile_size
        self._longest = self.side("longest_edge") if self.settings.flag("do_resize", True) else None
        self._splits = self.settings.flag("do_image_splitting", True)

    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        side = self._side
        if self._longest is not None:
            image = self.resized(image, *with_longest_side(image, self._longest))
        pieces: list[Piece] = []
        text = ""
        if self._splits and not is_coarse:
            image = self.resized(image, *_in_whole_tiles(image, side))
            for row in range(image.height // side if max(image.size) > side else 0):
                for column in range(image.width // side):
                    box = (column * side, row * side, (column + 1) * side, (row + 1) * side)
                    label = f"{text}{_AROUND}<row_{row + 1}_col_{column + 1}>"
                    pieces += [label, self.tile(image.crop(box))]
                    text = ""
                text = "\n"
        whole = self.tile(self.resized(image, side, side))
        return [*pieces, f"{2 * text}{_AROUND}<global-img>", whole, _AROUND]


def _in_whole_tiles(image: "Image", tile: int) -> tuple[int, int]:
    def whole(side: int) -> int:
        return max(1, math.ceil(side / tile)) * tile

    longer, ratio = whole(max(image.size)), image.width / image.height
    if ratio >= 1:
        return longer, whole(int(longer / ratio))
    return whole(int(longer * ratio)), longer


class Idefics3(Model):
    def __init__(self, config: Config) -> None:
        self.config = config

    def plan(self) -> ModelPlan:
        config = self.config
        text = config.text_part().with_defaults(model_type="llama", num_attention_heads=32)
        text_plan = plan_text_model(text)
        if not sees_images(config):
            return without_tower(text_plan, config, _ALIASES)
        vision = config.section("vision_config")
        vision = vision.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)
        tower, fold = SquareTower(vision, is_clip=False), config.size("scale_factor", 2)
        if tower.tile_size // tower.patch_size % fold:
            raise config.error("scale_factor does not divide the patches of a tile")
        token = config.token("image_token_id", text_plan.vocabulary_size)
        images = ImageInput(token, tower.rows, Idefics3Processor(tower, fold).cut)
        x = tower.norm(tower.encode(tower.embed()), "vision.post_layernorm")
        shuffled = tower.trace.output_rows(x, span=fold**2)  # The pixel shuffle.
        tokens = tower.linear(shuffled, "projector.proj", text.size("hidden_size"))
        return tower.join(text_plan, tokens, images, _ALIASES)


def _config_from_gguf(header: ProjectorHeader) -> dict[str, Any]:
    return {
        "vision_config": header.tower,
        "scale_factor": header.metadata.get("projector.scale_factor", 2),
        "image_token_id": header.token("<image>"),
    }


def _settings_from_gguf(header: ProjectorHeader) -> dict[str, Any]:
    """Earlier files lack the longest side, which is four tiles in all of the family's models."""
    longest = header.metadata.get("preproc_image_size", 4 * header.tower["image_size"])
    return {"size": {"longest_edge": longest}}


FAMILY = Family(
    Idefics3,
    model_types=("idefics3",),
    projector=ProjectorLayout(
        "idefics3", _config_from_gguf, _settings_from_gguf, {r"^mm\.model\.fc\.": "projector.proj."}
    ),
)
