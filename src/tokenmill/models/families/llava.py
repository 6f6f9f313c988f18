"""LLaVA 1.5 (arXiv:2310.03744) and LLaVA-Interleave: a vision tower, an MLP and a text model."""

from typing import TYPE_CHECKING, Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import ProjectorHeader, ProjectorLayout
from tokenmill.contracts.pictures import CLIP_COLOURS, Piece
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.image_processor import (
    ImageProcessor,
    with_class_row,
    with_longest_side,
)
from tokenmill.models.layers import Model, read_activation
from tokenmill.models.vision import SquareTower, plan_text_model, sees_images, without_tower

if TYPE_CHECKING:
    from PIL.Image import Image

_ALIASES = {
    r"^(language_model\.model|model\.language_model)\.": "model.",
    r"^language_model\.": "",
    r"^(model\.)?vision_tower\.(vision_model\.)?": "vision.",
    r"^(model\.)?multi_modal_projector\.": "projector.",
}
_IGNORED = (r"^vision\.(encoder|post_layernorm|head|embeddings.position_ids)",)
# The configs leave out whatever equals the defaults of transformers' Llama.
_LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
# The square around a narrow strip has up to 200 times its pixels.
_LONGEST_PADDED_SIDE = 8000


class LlavaProcessor(ImageProcessor):
    """One tile: the middle square of the picture, or all of it after padding or stretching."""

    defaults = CLIP_COLOURS

    def __init__(self, tower: SquareTower, keeps_class_row: bool) -> None:
        super().__init__(tower.config, tower.patch_size)
        self._side, self._is_clip = tower.tile_size, tower.is_clip
        self._keeps_class_row = keeps_class_row
        self._pads = self.settings.flag("do_pad", False)
        if type(size := self.settings.values.get("size")) is int:
            self.settings = self.settings.with_values(size={"shortest_edge": size})
        crops = "shortest_edge" in self.settings.section("size")
        self._shortest = self.side("shortest_edge") if crops else None

    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        tile = self.tile(self._square(self._padded(image) if self._pads else image))
        return [with_class_row(tile, self._keeps_class_row) if self._is_clip else tile]

    def _square(self, image: "Image") -> "Image":
        side, shortest = self._side, self._shortest
        if shortest is None:
            return self.resized(image, side, side)
        image = self.resized(image, *(shortest * own // min(image.size) for own in image.size))
        left, top = ((own - side) // 2 for own in image.size)
        return image.crop((left, top, left + side, top + side))

    def _padded(self, image: "Image") -> "Image":
        from PIL.Image import new  # Pillow is slow to import.

        if max(image.size) > _LONGEST_PADDED_SIDE:
            image = self.resized(image, *with_longest_side(image, _LONGEST_PADDED_SIDE))
        side = max(image.size)
        padded = new("RGB", (side, side), tuple(int(255 * mean) for mean in self.mean))
        padded.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return padded


class Llava(Model):
    def __init__(self, config: Config) -> None:
        self.config = config.with_aliases(image_token_index="image_token_id")

    def plan(self) -> ModelPlan:
        config = self.config
        text = config.text_part().with_defaults(model_type="llama", vocab_size=32000, **_LLAMA_7B)
        text_plan = plan_text_model(text)
        if not sees_images(config):
            return without_tower(text_plan, config, _ALIASES)
        vision = config.section("vision_config")
        kinds = ("clip_vision_model", "siglip_vision_model")
        tower = SquareTower(
            vision, is_clip=vision.choice("model_type", kinds, kinds[0]) == kinds[0]
        )
        images = self._image_input(tower, text_plan.vocabulary_size)
        layers = tower.layers_before(
            config.with_defaults(vision_feature_layer=-2), "vision_feature_layer"
        )
        x = tower.trace.output_rows(tower.encode(tower.embed(), layers))
        hidden, has_bias = text.size("hidden_size"), config.flag("multimodal_projector_bias", True)
        x = tower.linear(x, "projector.linear_1", hidden, has_bias)
        x = tower.trace.activate(x, read_activation(config, "projector_hidden_act", "gelu"))
        x = tower.linear(x, "projector.linear_2", hidden, has_bias)
        return tower.join(text_plan, x, images, _ALIASES, _IGNORED)

    def _image_input(self, tower: SquareTower, vocabulary_size: int) -> ImageInput:
        config = self.config
        strategy = config.choice("vision_feature_select_strategy", ("default", "full"), "default")
        if not tower.is_clip and strategy != "full":
            raise config.error("a SigLIP tower needs vision_feature_select_strategy 'full'")
        processor = LlavaProcessor(tower, keeps_class_row=strategy == "full")
        token = config.token("image_token_index", vocabulary_size)
        return ImageInput(token, tower.rows, processor.cut, marker="{}\n")


def _is_clip(header: ProjectorHeader) -> bool:
    return "vision.embeddings.class_embedding" in header.shapes


def _config_from_gguf(header: ProjectorHeader) -> dict[str, Any]:
    """The file holds the tower's layers up to the one that is read."""
    if "vision.post_layernorm.weight" in header.shapes:
        raise ModelLoadError("Its tower ends in a norm, which LLaVA's does not.")
    tower = {**header.tower, "model_type": "siglip_vision_model"}
    if _is_clip(header):
        function = "gelu" if header.metadata.get("use_gelu") else "quick_gelu"
        tower |= {"model_type": "clip_vision_model", "hidden_act": function}
    return {
        "vision_config": tower,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "default" if _is_clip(header) else "full",
        "multimodal_projector_bias": "projector.linear_1.bias" in header.shapes,
        # The first LLaVA models have no token for pictures, so one that no text makes stands in.
        "image_token_index": header.token("<image>", "<unk>", "<|reserved_special_token_0|>"),
    }


def _settings_from_gguf(header: ProjectorHeader) -> dict[str, Any]:
    side = header.tower["image_size"]
    size = {"shortest_edge": side} if _is_clip(header) else {"height": side, "width": side}
    return {"size": size, "do_pad": header.metadata.get("image_aspect_ratio") == "pad"}


FAMILY = Family(
    Llava,
    model_types=("llava",),
    projector=ProjectorLayout(
        "mlp",
        _config_from_gguf,
        _settings_from_gguf,
        {r"^mm\.0\.": "projector.linear_1.", r"^mm\.2\.": "projector.linear_2."},
        states_width=False,
        refused_keys=("image_grid_pinpoints",),  # LLaVA 1.6 cuts a picture into tiles.
    ),
)
