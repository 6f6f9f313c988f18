"""MiniMax-M2: Mixtral with sigmoid routing, partial RoPE, and norms over all heads at once."""

from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.deepseek_moe import GGUF, SIGMOID_ROUTING, DeepseekMoe, experts_from_gguf
from tokenmill.models.family import Family
from tokenmill.models.layers import read_count

_ALIASES = {
    r"block_sparse_moe": "mlp",
    r"\.mlp\.e_score_": ".mlp.gate.e_score_",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
# The published configs name what MiniMax's other models do otherwise.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    **{f"layernorm_{part}_beta": 1 for part in ("full_attention", "mlp")},
}


class MiniMaxM2(DeepseekMoe):
    def read_config(self, config: Config) -> Config:
        for key, value in _FIXED.items():
            config.refuse(key, unless=value)
        config.refuse("attn_type_list", unless=[1] * read_count(config, "num_hidden_layers"))
        config = super().read_config(config).with_aliases(moe_intermediate_size="intermediate_size")
        config = config.with_defaults(**SIGMOID_ROUTING, head_dim=128, rope_theta=5e6)
        size = config.size("head_dim")
        return config.with_defaults(partial_rotary_factor=config.size("rotary_dim", size) / size)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(qk_norm=True)

    def naming(self) -> Naming:
        return Naming(aliases=_ALIASES)

    def qk_norm(self, x: Value, name: str) -> Value:
        return self.norm(x, name)


FAMILY = Family(
    MiniMaxM2,
    model_types=("minimax_m2",),
    gguf=replace(
        GGUF,
        architecture="minimax-m2",
        config=lambda header, config: experts_from_gguf(header, config) | {"norm_topk_prob": True},
    ),
)
