"""BART (arXiv:1910.13461)."""

from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Slot, Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.encoder_decoder import FAIRSEQ_RENAMES, EncoderDecoder
from tokenmill.models.family import Family
from tokenmill.models.layers import NormStyle, head_size_of, read_activation, read_count

_POSITION_OFFSET = 2
_NAMING = Naming(
    renames=FAIRSEQ_RENAMES,
    aliases={r"^model\.": "", r"^((en|de)coder\.embed_tokens|lm_head)\.": "shared."},
)


class Bart(EncoderDecoder):
    def __init__(self, config: Config) -> None:
        config.refuse("tie_word_embeddings", unless=True)
        config.refuse("is_encoder_decoder", unless=True)
        size = head_size_of(config, config.size("d_model"), config.size("decoder_attention_heads"))
        norms, style = NormStyle(1e-5, layer_norm=True), AttentionStyle(size, size**-0.5)
        super().__init__(config, norms, style, has_bias=True)

    def plan(self) -> ModelPlan:
        return self.plan_with(self.config.size("max_position_embeddings"), _NAMING)

    def encode(self) -> Value:
        heads = self.config.size("encoder_attention_heads")
        size = head_size_of(self.config, self.hidden, heads)
        style = replace(self.style, head_size=size, scale=size**-0.5, mask="bidirectional")
        x = self._embed("encoder")
        for index in range(read_count(self.config, "encoder_layers")):
            name = f"encoder.layers.{index}"
            attended = self.self_attention(x, f"{name}.self_attn", heads, style, has_bias=True)
            x = self._add_and_norm(x, attended, f"{name}.self_attn")
            x = self._mlp(x, name, "encoder_ffn_dim")
        return x

    def decode(self, slots: list[Slot]) -> Value:
        x = self._embed("decoder")
        for index, slot in enumerate(slots):
            name = f"decoder.layers.{index}"
            attended = self.self_attention(
                x, f"{name}.self_attn", self.heads, self.style, True, slot
            )
            x = self._add_and_norm(x, attended, f"{name}.self_attn")
            attended = self.cross_attention(x, f"{name}.cross_attn", slot)
            x = self._add_and_norm(x, attended, f"{name}.cross_attn")
            x = self._mlp(x, name, "decoder_ffn_dim")
        has_bias = "final_logits_bias" in self.config.overrides.stored_tensors
        bias = self.vector("final_logits_bias", self.vocabulary_size) if has_bias else None
        return self.trace.linear(self.trace.output_rows(x), self.embedding, bias)

    def _embed(self, side: str) -> Value:
        trace, config = self.trace, self.config
        scale = self.hidden**0.5 if config.flag("scale_embedding", False) else 1
        rows = config.size("max_position_embeddings") + _POSITION_OFFSET
        positions = trace.embed(
            self.embedding_table(f"{side}.embed_positions", rows, self.hidden),
            "positions",
            _POSITION_OFFSET,
        )
        x = trace.add(trace.scale(trace.embed(self.embedding), scale), positions)
        return self.norm(x, f"{side}.layernorm_embedding")

    def _add_and_norm(self, x: Value, change: Value, name: str) -> Value:
        return self.norm(self.trace.add(x, change), f"{name}_layer_norm")

    def _mlp(self, x: Value, name: str, width_key: str) -> Value:
        function = read_activation(self.config, "activation_function", "gelu")
        output = self.plain_mlp(x, f"{name}.mlp", self.config.size(width_key), function, True)
        return self._add_and_norm(x, output, f"{name}.final")


FAMILY = Family(
    Bart,
    model_types=("bart",),
    fallback_heads=("ForCausalLM", "ForSequenceClassification", "EncoderModel"),
)
