"""StableLM 2 (arXiv:2402.17834) and StableLM-3B."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class StableLm(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_aliases(rms_norm_eps="layer_norm_eps").with_defaults(
            partial_rotary_factor=0.25, rms_norm_eps=1e-5
        )

    def read_options(self, config: Config) -> DecoderOptions:
        is_parallel = config.flag("use_parallel_residual", False)
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=config.flag("use_qkv_bias", False),
            qk_norm=config.flag("qk_layernorm", False),
            parallel_residual="shared norm" if is_parallel else None,
        )

    def naming(self) -> Naming:
        return Naming({"q_norm": "q_layernorm.norms", "k_norm": "k_layernorm.norms"})

    def qk_norm(self, x: Value, name: str) -> Value:
        """LayerNorm of each head, with weights of its own and no bias."""
        size = self.shape.head_size
        weight = self.trace.weight(
            {f"{name}.{head}.weight": size for head in range(x.width // size)}
        )
        return self.trace.norm(x, size, self.norms.epsilon, True, weight)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "use_qkv_bias": header.has_qkv_bias,
        "qk_layernorm": header.has_in_layer("attn_q_norm.weight"),
        "use_parallel_residual": not header.has_in_layer("ffn_norm.weight"),
    }


# The converter writes this key as true for sequential models too, so the tensors decide.
_GGUF = GgufLayout("stablelm", config=_from_gguf, accepted_keys=("use_parallel_residual",))
FAMILY = Family(StableLm, model_types=("stablelm",), gguf=_GGUF)
