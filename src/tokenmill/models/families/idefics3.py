"""Idefics3 and SmolVLM: tiles go through SigLIP, and each square of patches becomes one token."""

from collections.abc import Callable

from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.vision import VisionTower

_ALIASES = {
    r"^model\.text_model\.": "model.",
    r"^model\.vision_model\.": "vision.",
    r"^model\.connector\.modality_projection\.": "projector.",
}


def plan(config: Config, plan_text: Callable[[Config], ModelPlan]) -> ModelPlan:
    text = config.text_part().with_defaults(model_type="llama", num_attention_heads=32)
    text_plan = plan_text(text)
    vision = config.section("vision_config").with_defaults(hidden_size=1152, num_attention_heads=16)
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
    x = tower.norm(tower.see(images, tower.layers), "vision.post_layernorm")
    folded = tower.trace.output_rows(x, span=images.fold**2)
    return tower.join(
        text_plan,
        tower.linear(folded, "projector.proj", text.size("hidden_size")),
        images,
        _ALIASES,
    )
