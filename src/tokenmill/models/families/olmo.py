"""OLMo (arXiv:2402.00838): Llama with LayerNorms that have no weights, and clipped projections."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class Olmo(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_defaults(max_position_embeddings=2048, rms_norm_eps=1e-5)

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(qkv_bias=has_bias, output_bias=has_bias)

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        return self.trace.norm(x, group or x.width, self.norms.epsilon, centers=True)

    def attention(self, projected: list[Value], name: str, index: int) -> Value:
        if limit := self.config.optional_number("clip_qkv"):
            projected = [self.trace.emit(Clamp(value, limit)) for value in projected]
        return super().attention(projected, name, index)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return {"clip_qkv": header.metadata.get("attention.clamp_kqv") or None}


FAMILY = Family(
    Olmo, model_types=("olmo",), gguf=GgufLayout("olmo", config=_from_gguf, permutes_qk=True)
)
