"""LLaVA 1.5 and LLaVA-Interleave: a vision tower and a small MLP ahead of a text model."""

from collections.abc import Callable

from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.builder import read_activation
from tokenmill.models.config import Config
from tokenmill.models.vision import VisionTower

_ALIASES = {
    r"^(language_model\.model|model\.language_model)\.": "model.",
    r"^language_model\.": "",
    r"^(model\.)?vision_tower\.(vision_model\.)?": "vision.",
    r"^(model\.)?multi_modal_projector\.": "projector.",
}
# The configs leave out whatever equals the defaults of transformers' Llama.
_LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def plan(config: Config, plan_text: Callable[[Config], ModelPlan]) -> ModelPlan:
    config = config.with_aliases(image_token_index="image_token_id")
    text = config.text_part().with_defaults(model_type="llama", vocab_size=32000, **_LLAMA_7B)
    text_plan, vision = plan_text(text), config.section("vision_config")
    kind = vision.choice(
        "model_type", ("clip_vision_model", "siglip_vision_model"), "clip_vision_model"
    )
    tower = VisionTower(vision, is_clip=kind == "clip_vision_model")
    strategy = config.choice("vision_feature_select_strategy", ("default", "full"), "default")
    keeps_all = strategy == "full"
    if not (tower.is_clip or keeps_all):
        raise config.error("a SigLIP tower needs vision_feature_select_strategy 'full'")
    images = ImageInput(
        layout="llava",
        token=config.token("image_token_index", text_plan.vocabulary_size),
        tile_size=vision.size("image_size", 224),
        patch_size=vision.size("patch_size", 32 if tower.is_clip else 16),
        has_class_row=tower.is_clip,
        keeps_class_row=tower.is_clip and keeps_all,
    )
    last = config.values.get("vision_feature_layer", -2)
    if type(last) is not int or not -tower.layers <= last <= tower.layers:
        raise config.error(f"vision_feature_layer must be one of the tower's layers, not {last!r}")

    x = tower.trace.output_rows(tower.see(images, last % (tower.layers + 1)))
    hidden, has_bias = text.size("hidden_size"), config.flag("multimodal_projector_bias", True)
    x = tower.linear(x, "projector.linear_1", hidden, has_bias)
    x = tower.trace.activate(x, read_activation(config, "projector_hidden_act", "gelu"))
    x = tower.linear(x, "projector.linear_2", hidden, has_bias)
    return tower.join(
        text_plan,
        x,
        images,
        _ALIASES,
        ignored=(r"^vision\.(encoder|post_layernorm|head|embeddings.position_ids)",),
    )
