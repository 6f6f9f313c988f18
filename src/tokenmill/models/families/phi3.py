"""Phi-3 (arXiv:2404.14219) and Phi-4: Llama with fused tensors, and often LongRoPE."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class Phi3(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_defaults(rms_norm_eps=1e-5)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(sliding_layers=(True,))

    def naming(self) -> Naming:
        fusions = fused("qkv_proj", self.shape.qkv) | fused("gate_up_proj", self.gate_up_widths)
        return Naming(fusions=fusions)


def long_rope_from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    if "rope_factors_long.weight" not in header.shapes:
        return {}
    trained_window = header.metadata.get("rope.scaling.original_context_length")
    scaling = {
        "rope_type": "longrope",
        "long_factor": header.read_vector("rope_factors_long.weight"),
        "short_factor": header.read_vector("rope_factors_short.weight"),
        "original_max_position_embeddings": trained_window,
        "attention_factor": header.metadata.get("rope.scaling.attn_factor"),
    }
    return {"rope_scaling": scaling}


FAMILY = Family(Phi3, model_types=("phi3",), gguf=GgufLayout("phi3", config=long_rope_from_gguf))
