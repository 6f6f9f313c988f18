"""Mixtral: Mistral with a mixture of experts."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.experts import ExpertDecoder

_NAMING = Naming(
    aliases={
        r"block_sparse_moe": "mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }
)


def plan(config: Config) -> ModelPlan:
    config = config.with_aliases(
        num_experts="num_local_experts", moe_intermediate_size="intermediate_size"
    )
    config = config.with_defaults(norm_topk_prob=True, rope_theta=1e6, rms_norm_eps=1e-5)
    return ExpertDecoder(config, DecoderOptions(slides=(True,), naming=_NAMING)).plan()
