"""Idefics3 (arXiv:2408.12637): tiles go through SigLIP, and a square of patches becomes a token."""

from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.layers import Model
from tokenmill.models.vision import VisionTower, plan_text_model

_ALIASES = {
    r"^model\.text_model\.": "model.",
    r"^model\.vision_model\.": "vision.",
    r"^model\.connector\.modality_projection\.": "projector.",
}


class Idefics3(Model):
    def __init__(self, config: Config) -> None:
        self.config = config

    def plan(self) -> ModelPlan:
        config = self.config
        text = config.text_part().with_defaults(model_type="llama", num_attention_heads=32)
        text_plan = plan_text_model(text)
        vision = config.section("vision_config")
        vision = vision.with_defaults(hidden_size=1152, num_attention_heads=16)
        images = ImageInput(
            layout="idefics3",
            token=config.token("image_token_id", text_plan.vocabulary_size),
            tile_size=vision.size("image_size", 224),
            patch_size=vision.size("patch_size", 32),
            fold=config.size("scale_factor", 2),
        )
        if images.tile_size // images.patch_size % images.fold:
            raise config.error("scale_factor does not divide the patches of a tile")
        tower = VisionTower(vision, is_clip=False)
        x = tower.norm(tower.encode(images, tower.layers), "vision.post_layernorm")
        shuffled = tower.trace.output_rows(x, span=images.fold**2)  # The pixel shuffle.
        tokens = tower.linear(shuffled, "projector.proj", text.size("hidden_size"))
        return tower.join(text_plan, tokens, images, _ALIASES)


FAMILY = Family(Idefics3, model_types=("idefics3",))
