"""LLaVA 1.5 (arXiv:2310.03744) and LLaVA-Interleave: a vision tower, an MLP and a text model."""

from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.layers import Model, read_activation
from tokenmill.models.vision import VisionTower, plan_text_model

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


class Llava(Model):
    def __init__(self, config: Config) -> None:
        self.config = config.with_aliases(image_token_index="image_token_id")

    def plan(self) -> ModelPlan:
        config = self.config
        text = config.text_part().with_defaults(model_type="llama", vocab_size=32000, **_LLAMA_7B)
        text_plan, vision = plan_text_model(text), config.section("vision_config")
        kinds = ("clip_vision_model", "siglip_vision_model")
        tower = VisionTower(
            vision, is_clip=vision.choice("model_type", kinds, kinds[0]) == kinds[0]
        )
        images = self._image_input(tower, text_plan.vocabulary_size)
        last = config.values.get("vision_feature_layer", -2)
        if type(last) is not int or not -tower.layers <= last <= tower.layers:
            raise config.error(
                f"vision_feature_layer must be one of the tower's layers, not {last!r}"
            )

        x = tower.trace.output_rows(tower.encode(images, last % (tower.layers + 1)))
        hidden, has_bias = text.size("hidden_size"), config.flag("multimodal_projector_bias", True)
        x = tower.linear(x, "projector.linear_1", hidden, has_bias)
        x = tower.trace.activate(x, read_activation(config, "projector_hidden_act", "gelu"))
        x = tower.linear(x, "projector.linear_2", hidden, has_bias)
        return tower.join(text_plan, x, images, _ALIASES, _IGNORED)

    def _image_input(self, tower: VisionTower, vocabulary_size: int) -> ImageInput:
        config = self.config
        strategy = config.choice("vision_feature_select_strategy", ("default", "full"), "default")
        if not tower.is_clip and strategy != "full":
            raise config.error("a SigLIP tower needs vision_feature_select_strategy 'full'")
        return ImageInput(
            layout="llava",
            token=config.token("image_token_index", vocabulary_size),
            tile_size=tower.config.size("image_size", 224),
            patch_size=tower.config.size("patch_size", 32 if tower.is_clip else 16),
            has_class_row=tower.is_clip,
            keeps_class_row=tower.is_clip and strategy == "full",
        )


FAMILY = Family(Llava, model_types=("llava",))
