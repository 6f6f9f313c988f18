"""Granite 3 MoE: Granite with a mixture of experts in every layer."""

from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.families.granite import GGUF, Granite
from tokenmill.models.family import Family
from tokenmill.models.moe import moe


class GraniteMoe(Granite):
    def read_config(self, config: Config) -> Config:
        config = config.with_aliases(
            num_experts="num_local_experts", moe_intermediate_size="intermediate_size"
        )
        return super().read_config(config)

    def naming(self) -> Naming:
        return Naming(
            aliases={
                r"block_sparse_moe": "mlp",
                r"\.router\.(layer\.)?": ".gate.",
                r"\.input_linear\.weight$": ".experts.gate_up_proj",
                r"\.output_linear\.weight$": ".experts.down_proj",
            }
        )

    def mlp(self, x: Value, name: str, index: int) -> Value:
        # A softmax over the chosen logits equals the whole softmax, normalized over the chosen.
        return moe(self, x, name, normalizes=True)


FAMILY = Family(
    GraniteMoe,
    model_types=("granitemoe",),
    gguf=replace(GGUF, architecture="granitemoe"),
    converts_to="granitemoe",
)
