"""LFM2 (arXiv:2511.23404): gated short convolutions in most layers, and attention in the others."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from tokenmill.contracts.layouts import GgufHeader, GgufLayout, GgufTensor
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family
from tokenmill.models.layers import read_count
from tokenmill.models.mamba2 import convolution
from tokenmill.models.text_part import TEXT_ALIASES

_ALIASES = {
    r"\.embedding_norm\.": ".norm.",
    r"\.operator_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.([qk])_layernorm\.": r".\1_norm.",
    r"\.feed_forward\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


class Lfm2(Decoder):
    supported_layers: ClassVar[tuple[str, ...]] = ("conv", "full_attention")

    def read_config(self, config: Config) -> Config:
        config = config.text_part()
        config.ignore("block_norm_eps")  # It repeats norm_eps.
        config.refuse("block_use_swiglu", unless=True)
        config.refuse("use_pos_enc", unless=True)
        config = config.with_aliases(rms_norm_eps="norm_eps")
        config = config.with_values(tie_word_embeddings=config.values.get("tie_embedding"))
        config = config.with_defaults(
            rms_norm_eps=1e-5,
            tie_word_embeddings=True,
            rope_theta=1e6,
            max_position_embeddings=128_000,
            conv_L_cache=3,
        )
        if "layer_types" not in config:
            config = config.with_values(layer_types=self.default_layer_types(config))
        return config.with_values(intermediate_size=self.read_mlp_width(config))

    def default_layer_types(self, config: Config) -> list[str]:
        layers = range(read_count(config, "num_hidden_layers"))
        attending = config.values.get("full_attn_idxs", layers)
        if not isinstance(attending, list | range):
            raise config.error("full_attn_idxs must be a list")
        return ["full_attention" if index in attending else "conv" for index in layers]

    def read_mlp_width(self, config: Config) -> int:
        """The config gives an ungated MLP's width, from which the true one follows as in Llama."""
        width = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
        factor = config.number("block_ffn_dim_multiplier", 1)
        if not config.flag("block_auto_adjust_ff_dim", True):
            return width
        multiple = config.size("block_multiple_of", 256)
        return -(-int(factor * (2 * width // 3)) // multiple) * multiple

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(qk_norm=True)

    def naming(self) -> Naming:
        towers = r"^(model\.)?(vision_tower|multi_modal_projector)\."
        return Naming(aliases=TEXT_ALIASES | _ALIASES, ignored=(towers,))

    @cached_property
    def _is_convolution(self) -> list[bool]:
        return [kind == "conv" for kind in self.layer_types(self.supported_layers)]

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        if not self._is_convolution[index]:
            return self.attention_block(x, name, index)
        trace, hidden, has_bias = self.trace, x.width, self.has_output_bias(index)
        projected = self.linear(x, f"{name}.conv.in_proj", 3 * hidden, has_bias)
        input_gate, output_gate, values = projected.split(hidden, hidden, hidden)
        gated, taps = trace.multiply(input_gate, values), self.config.size("conv_L_cache")
        convolved = convolution(self, gated, f"{name}.conv.conv", taps, has_bias)
        return trace.multiply(output_gate, convolved), f"{name}.conv.out_proj"

    def attention_block(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        return super().token_mixer(x, name, index)

    def has_output_bias(self, index: int) -> bool:
        if self._is_convolution[index]:
            return self.config.flag("conv_bias", False)
        return super().has_output_bias(index)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    has_heads = header.per_layer("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in has_heads],
        "block_auto_adjust_ff_dim": False,
    }


GGUF = GgufLayout(
    "lfm2",
    keys={"conv_L_cache": "shortconv.l_cache"},
    config=_from_gguf,
    tensors={f"conv.{layer}": f"shortconv.{layer}" for layer in ("in_proj", "conv", "out_proj")},
    # LFM2's files have the last norm under the name of a first one.
    sources=lambda config: [{"model.norm.weight": GgufTensor("token_embd_norm.weight")}],
)
FAMILY = Family(Lfm2, model_types=("lfm2", "lfm2_vl"), gguf=GGUF)
