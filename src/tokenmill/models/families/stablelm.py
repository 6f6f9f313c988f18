"""StableLM 2 and StableLM-3B."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions


class _StableLm(Decoder):
    def norm_heads(self, x: Value, name: str) -> Value:
        """Each head has weights of its own, and no bias."""
        size = self.shape.head_size
        weight = self.trace.weight(
            {f"{name}.{head}.weight": size for head in range(x.width // size)}
        )
        return self.trace.norm(x, size, self.norms.epsilon, True, weight)


def plan(config: Config) -> ModelPlan:
    config = config.with_aliases(rms_norm_eps="layer_norm_eps")
    options = DecoderOptions(
        layer_norm=True,
        qkv_bias=config.flag("use_qkv_bias", False),
        norms_heads=config.flag("qk_layernorm", False),
        parallel="shared norm" if config.flag("use_parallel_residual", False) else None,
        naming=Naming({"q_norm": "q_layernorm.norms", "k_norm": "k_layernorm.norms"}),
    )
    return _StableLm(
        config.with_defaults(partial_rotary_factor=0.25, rms_norm_eps=1e-5), options
    ).plan()
