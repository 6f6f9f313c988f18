"""Granite 4: Mamba-2 or attention in each layer, and a shared MLP with or without experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.models import mamba2
from tokenmill.models.config import Config
from tokenmill.models.families.granite import GGUF
from tokenmill.models.families.granitemoe import GraniteMoe
from tokenmill.models.family import Family
from tokenmill.models.layers import read_count

_MAMBA = ("mamba", "linear_attention")


class GraniteMoeHybrid(GraniteMoe):
    def read_config(self, config: Config) -> Config:
        config = config.with_aliases(layer_types="layers_block_type")
        mamba2.refuse_step_limit(config)
        positions = config.choice("position_embedding_type", ("rope", "nope"), "nope")
        config = config.with_values(use_rope=positions == "rope").with_defaults(
            mamba_d_ssm=config.size("mamba_expand", 2) * config.size("hidden_size"),
            mamba_n_heads=128,
            mamba_n_groups=1,
            mamba_d_state=256,
            mamba_d_conv=4,
            shared_intermediate_size=1024,
            layer_types=["mamba"] * read_count(config, "num_hidden_layers"),
        )
        return super().read_config(config)

    @cached_property
    def _is_mamba(self) -> list[bool]:
        kinds = self.layer_types((*_MAMBA, "attention", "full_attention"))
        return [kind in _MAMBA for kind in kinds]

    @property
    def _shared_mlp(self) -> str:
        """Without experts it is the layer's one MLP, as in GGUF."""
        return "mlp.shared_expert" if self.config.values.get("num_experts") else "mlp"

    def naming(self) -> Naming:
        shared, width = self._shared_mlp, self.config.size("shared_intermediate_size")
        aliases = {
            r"shared_mlp\.input_linear": f"{shared}.gate_up_proj",
            r"shared_mlp\.output_linear": f"{shared}.down_proj",
        }
        halves = {f"{shared}.gate_proj": width, f"{shared}.up_proj": width}
        naming = super().naming().extended(aliases)
        return replace(naming, fusions=fused(f"{shared}.gate_up_proj", halves))

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        if not self._is_mamba[index]:
            return super().token_mixer(x, name, index)
        return mamba2.mamba2(self, x, f"{name}.mamba", self.activation), f"{name}.mamba.out_proj"

    def has_output_bias(self, index: int) -> bool:
        if self._is_mamba[index]:
            return self.config.flag("mamba_proj_bias", False)
        return super().has_output_bias(index)

    def mlp(self, x: Value, name: str, index: int) -> Value:
        module = name.removesuffix("mlp") + self._shared_mlp
        width = self.config.size("shared_intermediate_size")
        shared = self.gated_mlp(x, module, width, self.activation, self.options.mlp_bias)
        if not self.config.values.get("num_experts"):
            return shared
        return self.trace.add(super().mlp(x, name, index), shared)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return GGUF.config(header, config) | mamba2.biases_from_gguf(header)


FAMILY = Family(
    GraniteMoeHybrid,
    model_types=("granitemoehybrid",),
    gguf=replace(
        GGUF,
        architecture="granitehybrid",
        keys={**GGUF.keys, **mamba2.GGUF_KEYS},
        config=_from_gguf,
        tensors=mamba2.GGUF_TENSORS,
        sources=mamba2.gguf_sources,
    ),
)
