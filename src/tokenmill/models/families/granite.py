"""Granite 3: Llama with multipliers on its embeddings, attention scores, residuals and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import Family

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# The converter writes these also for a Granite 4 without Mamba.
_MAMBA_KEYS = tuple(
    f"ssm.{key}"
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
)


class Granite(Llama):
    def read_config(self, config: Config) -> Config:
        return super().read_config(config.with_defaults(**dict.fromkeys(_MULTIPLIERS, 1.0)))

    def read_options(self, config: Config) -> DecoderOptions:
        return replace(
            super().read_options(config),
            embedding_scale=config.number("embedding_multiplier"),
            attention_scale=config.number("attention_multiplier"),
            residual_scale=config.number("residual_multiplier"),
            logit_scale=1 / config.number("logits_scaling"),
            rope_layers=(config.flag("use_rope", True),),
        )


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp has its own default for the attention scale, and a key that switches RoPE off."""
    entries = {
        "attention_multiplier": config.get("attention_multiplier") or config["head_dim"] ** -0.5,
        "use_rope": header.metadata.get("rope.scaling.finetuned"),
    }
    is_fourth = "ssm.conv_kernel" in header.metadata or "shared_expert_intermediate_size" in config
    return entries | _fourth_from_gguf(header, config) if is_fourth else entries


def _fourth_from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """Granite 4, which has the architecture of Granite 3 if none of its layers has Mamba."""
    has_rope = header.metadata.get("rope.scaling.finetuned", True)
    width = config.get("shared_expert_intermediate_size") or config.get("intermediate_size")
    return {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba" if found else "attention" for found in header.layers_with("ssm_a")],
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": width,
    }


GGUF = GgufLayout(
    "granite", keys=_MULTIPLIERS, config=_from_gguf, permutes_qk=True, accepted_keys=_MAMBA_KEYS
)
FAMILY = Family(Granite, model_types=("granite",), gguf=GGUF, converts_to="granite")
