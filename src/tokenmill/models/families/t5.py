"""T5 (arXiv:1910.10683), T5 1.1 and Flan-T5."""

from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Slot, Value
from tokenmill.ir.ops.attention import AttentionStyle, DistanceBias
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.encoder_decoder import EncoderDecoder
from tokenmill.models.family import Family
from tokenmill.models.layers import NormStyle, read_activation, read_count
from tokenmill.models.position_buckets import position_buckets

_FURTHEST = 4096
_NAMES = {
    "layers": "block",
    "self_attn": "layer.0.SelfAttention",
    "self_norm": "layer.0.layer_norm",
    "cross_attn": "layer.1.EncDecAttention",
    "cross_norm": "layer.1.layer_norm",
    "encoder_mlp": "layer.1.DenseReluDense",
    "encoder_norm": "layer.1.layer_norm",
    "decoder_mlp": "layer.2.DenseReluDense",
    "decoder_norm": "layer.2.layer_norm",
    **{f"{letter}_proj": letter for letter in "qkvo"},
    "gate_proj": "wi_0",
    "up_proj": "wi_1",
    "down_proj": "wo",
}
_NAMING = Naming(
    _NAMES,
    aliases={r"^(en|de)coder\.embed_tokens\.": "shared.", r"\.wi\.": ".wi_1."},
    ignored=(r"EncDecAttention\.relative_attention_bias",),
)


class T5(EncoderDecoder):
    def __init__(self, config: Config) -> None:
        config = config.with_aliases(
            decoder_attention_heads="num_heads", decoder_layers="num_decoder_layers"
        )
        config = config.with_aliases(decoder_layers="num_layers")
        config = config.with_defaults(decoder_start_token_id=0)
        norms = NormStyle(config.number("layer_norm_epsilon", 1e-6))
        style = AttentionStyle(config.size("d_kv"), scale=1.0)
        super().__init__(config, norms, style, has_bias=False)

    def plan(self) -> ModelPlan:
        # Positions are relative, so a longer window than the trained one works if it is asked for.
        trained, wanted = self.config.size("n_positions", 512), self.config.overrides.context_window
        return self.plan_with(max(trained, wanted or 0), _NAMING)

    def encode(self) -> Value:
        x, style = self.trace.embed(self.embedding), self._style("encoder")
        for index in range(read_count(self.config, "num_layers")):
            x = self._self_attention(x, f"encoder.layers.{index}", style, None)
            x = self._mlp(x, "encoder", index)
        return self.norm(x, "encoder.final_layer_norm")

    def decode(self, slots: list[Slot]) -> Value:
        trace, config = self.trace, self.config
        x, style = trace.embed(self.embedding), self._style("decoder")
        for index, slot in enumerate(slots):
            name = f"decoder.layers.{index}"
            x = self._self_attention(x, name, style, slot)
            normed = self.norm(x, f"{name}.cross_norm")
            x = trace.add(x, self.cross_attention(normed, f"{name}.cross_attn", slot))
            x = self._mlp(x, "decoder", index)
        x = self.norm(trace.output_rows(x), "decoder.final_layer_norm")
        is_tied = config.flag("tie_word_embeddings", True)
        if config.flag("scale_decoder_outputs", is_tied):
            x = trace.scale(x, self.hidden**-0.5)
        if not is_tied or "lm_head.weight" in config.overrides.stored_tensors:
            return self.linear(x, "lm_head", self.vocabulary_size, role="vocabulary")
        return trace.linear(x, self.embedding)

    def _self_attention(
        self, x: Value, name: str, style: AttentionStyle, slot: Slot | None
    ) -> Value:
        normed = self.norm(x, f"{name}.self_norm")
        return self.trace.add(
            x, self.self_attention(normed, f"{name}.self_attn", self.heads, style, False, slot)
        )

    def _mlp(self, x: Value, side: str, index: int) -> Value:
        config, name = self.config, f"{side}.layers.{index}.{side}"
        kind = config.choice(
            "feed_forward_proj", ("relu", "gelu", "gated-gelu", "gated-silu"), "relu"
        )
        usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        is_gated = config.flag("is_gated_act", kind.startswith("gated"))
        block = self.gated_mlp if is_gated else self.plain_mlp
        function = read_activation(config, "dense_act_fn", usual)
        output = block(
            self.norm(x, f"{name}_norm"), f"{name}_mlp", config.size("d_ff"), function, False
        )
        return self.trace.add(x, output)

    def _style(self, side: str) -> AttentionStyle:
        config = self.config
        count = config.size("relative_attention_num_buckets", 32)
        furthest = config.size("relative_attention_max_distance", 128)
        if not 4 <= count < 2 * furthest <= 2 * _FURTHEST:
            raise config.error("the buckets of relative attention do not fit its distance")
        buckets = position_buckets(count, furthest, is_bidirectional=side == "encoder")
        weight = self.vector(
            f"{side}.layers.0.self_attn.relative_attention_bias.weight", count * self.heads
        )
        bias = DistanceBias(weight, buckets)
        return replace(
            self.style, mask="bidirectional" if side == "encoder" else "causal", distance_bias=bias
        )


FAMILY = Family(
    T5,
    model_types=("t5",),
    fallback_heads=("ForCausalLM", "ForSequenceClassification", "EncoderModel"),
)
