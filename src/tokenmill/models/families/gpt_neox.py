"""GPT-NeoX (arXiv:2204.06745): Pythia, RedPajama and Dolly."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

_NAMES = {
    "model.embed_tokens": "gpt_neox.embed_in",
    "model.layers": "gpt_neox.layers",
    "model.norm": "gpt_neox.final_layer_norm",
    "self_attn": "attention",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


class GptNeoX(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_aliases(
            partial_rotary_factor="rotary_pct",
            rope_theta="rotary_emb_base",
            rms_norm_eps="layer_norm_eps",
        ).with_defaults(partial_rotary_factor=0.25, hidden_act="gelu", rms_norm_eps=1e-5)

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", True)
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=has_bias,
            output_bias=has_bias,
            mlp_bias=True,
            gated_mlp=False,
            parallel_residual="own norms" if config.flag("use_parallel_residual", True) else None,
        )

    def naming(self) -> Naming:
        return Naming(
            _NAMES,
            fused("query_key_value", self.shape.qkv, self.shape.heads),
            aliases={r"^embed_out\.": "lm_head."},
            ignored=(r"\.attention\.(masked_)?bias$",),
        )


FAMILY = Family(
    GptNeoX,
    model_types=("gpt_neox",),
    gguf=GgufLayout("gptneox", keys={"use_parallel_residual": "use_parallel_residual"}),
)
