"""Command R and Aya: attention and the MLP side by side, after one LayerNorm without a bias."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class Cohere(Decoder):
    def read_config(self, config: Config) -> Config:
        # The first Command R states 8,192 positions, and its real window under another key.
        window = config.values.get("model_max_length")
        config = config.with_aliases(rms_norm_eps="layer_norm_eps").with_defaults(
            logit_scale=0.0625,
            max_position_embeddings=8192,
            rms_norm_eps=1e-5,
            rope_theta=5e5,
            tie_word_embeddings=True,
        )
        return config.with_values(max_position_embeddings=window)

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            positions="interleaved rope",
            qk_norm=config.flag("use_qk_norm", False),
            parallel_residual="shared norm",
            logit_scale=config.number("logit_scale"),
        )

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        """Each group, which is a head of the queries or the keys, has weights of its own."""
        weight = self.vector(f"{name}.weight", x.width)
        return self.trace.norm(x, group or x.width, self.norms.epsilon, True, weight)


def from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "logit_scale": header.metadata.get("logit_scale") or 1.0,
        "rope_theta": config.get("rope_theta", 1e4),
        "use_qk_norm": header.has_in_layer("attn_q_norm.weight"),
    }


FAMILY = Family(
    Cohere,
    model_types=("cohere",),
    gguf=GgufLayout("command-r", config=from_gguf, accepted_keys=("max_position_embeddings",)),
)
