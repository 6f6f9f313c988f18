"""MiniCPM (arXiv:2404.06395): Llama with the multipliers of muP, and in one form with experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.families.llama import Llama
from tokenmill.models.families.mixtral import EXPERT_ALIASES
from tokenmill.models.families.phi3 import long_rope_from_gguf
from tokenmill.models.family import Family
from tokenmill.models.moe import moe


class MiniCpm(Llama):
    def read_config(self, config: Config) -> Config:
        config.refuse("sparse_config", unless=None)
        config = config.with_aliases(moe_intermediate_size="intermediate_size")
        return super().read_config(config.with_defaults(tie_word_embeddings=True))

    def read_options(self, config: Config) -> DecoderOptions:
        return replace(
            super().read_options(config),
            embedding_scale=config.number("scale_emb"),
            residual_scale=config.number("scale_depth") / self.shape.layers**0.5,
            logit_scale=config.number("dim_model_base") / self.shape.hidden,
        )

    def naming(self) -> Naming:
        return Naming(aliases=EXPERT_ALIASES)

    def mlp(self, x: Value, name: str, index: int) -> Value:
        if self.config.values.get("num_experts"):
            return moe(self, x, name, normalizes=True)
        return super().mlp(x, name, index)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """The first files have no multipliers, and mean those of the first models."""
    keys = ("embedding_scale", "residual_scale", "logit_scale")
    stored = Config({key: header.metadata.get(key) for key in keys}, "The GGUF file")
    depth, hidden = config["num_hidden_layers"] ** 0.5, config["hidden_size"]
    return long_rope_from_gguf(header, config) | {
        "scale_emb": stored.number("embedding_scale", 12),
        "scale_depth": stored.number("residual_scale", 1.4 / depth) * depth,
        "dim_model_base": hidden / stored.number("logit_scale", hidden / 256),
    }


FAMILY = Family(
    MiniCpm,
    model_types=("minicpm",),
    gguf=GgufLayout("minicpm", config=_from_gguf, permutes_qk=True),
)
