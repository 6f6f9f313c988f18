"""Mistral Small 3.1 and later, and Ministral 3, of which only the text model is run.

The GGUF architecture holds the text model, with or without Ministral 3's query scale.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.family import Family, family_of
from tokenmill.models.layers import Model
from tokenmill.models.text_part import TEXT_ALIASES

_TOWER = r"^(model\.)?(vision_tower|multi_modal_projector)\."
_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


class Mistral3(Model):
    def __init__(self, config: Config) -> None:
        if "text_config" not in config:
            raise config.error("text_config is missing")
        # The published configs leave the tie at a default that their own tensors contradict.
        has_head = any(name in config.overrides.stored_tensors for name in _HEADS)
        text = config.text_part().with_defaults(model_type="mistral", tie_word_embeddings=True)
        self._text = text.with_values(tie_word_embeddings=False) if has_head else text

    def plan(self) -> ModelPlan:
        plan = family_of(self._text).model(self._text).plan()
        return replace(plan, naming=plan.naming.extended(TEXT_ALIASES, (_TOWER,)))


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(config["rope_scaling"] or {})
    if beta := header.metadata.get("attention.temperature_scale"):
        rope["llama_4_scaling_beta"] = beta
    rope["rope_theta"] = config.get("rope_theta")
    return {"model_type": "ministral3", "rope_scaling": None, "rope_parameters": rope}


FAMILY = Family(
    Mistral3,
    model_types=("mistral3",),
    gguf=GgufLayout(
        "mistral3",
        config=_from_gguf,
        permutes_qk=True,
        reads_rope_freqs=True,
        accepted_keys=("image_token_index", "spatial_merge_size"),
        fixed_keys={"rope.scaling.mscale": 1},
    ),
)
