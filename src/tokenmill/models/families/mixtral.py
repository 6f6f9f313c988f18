"""Mixtral (arXiv:2401.04088): Mistral with a mixture of experts."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family
from tokenmill.models.moe import moe

EXPERT_ALIASES = {
    r"block_sparse_moe": "mlp",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


class Mixtral(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_aliases(
            num_experts="num_local_experts", moe_intermediate_size="intermediate_size"
        ).with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(sliding_layers=(True,))

    def naming(self) -> Naming:
        return Naming(aliases=EXPERT_ALIASES)

    def mlp(self, x: Value, name: str, index: int) -> Value:
        return moe(self, x, name, normalizes=True)


FAMILY = Family(Mixtral, model_types=("mixtral",), converts_to="llama")
