"""OLMo 2, which normalizes what its blocks give instead of what they take."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions

_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


class _Olmo2(Decoder):
    def norm_heads(self, x: Value, name: str) -> Value:
        """All heads together."""
        return self.norm(x, name)


def plan(config: Config) -> ModelPlan:
    has_bias = config.flag("attention_bias", False)
    options = DecoderOptions(
        qkv_bias=has_bias,
        output_bias=has_bias,
        norms_heads=True,
        norms_inputs=False,
        norms_outputs=True,
        naming=Naming(_NAMES),
    )
    return _Olmo2(config.with_defaults(rms_norm_eps=1e-5), options).plan()
