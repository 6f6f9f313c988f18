"""What encoder-decoder models share.

The encoder's output begins each sequence. Its rows store the keys and values of cross-attention, in
the same pages in which the later rows store those of self-attention.
"""

from abc import abstractmethod
from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Slot, Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.plan import ModelPlan, SourceInput
from tokenmill.models.config import Config
from tokenmill.models.layers import Layers, Model, NormStyle, read_count

# BART and Whisper name a layer's parts as fairseq does.
FAIRSEQ_RENAMES = {
    "o_proj": "out_proj",
    "cross_attn": "encoder_attn",
    "mlp.up_proj": "fc1",
    "mlp.down_proj": "fc2",
}


class EncoderDecoder(Layers, Model):
    """The config has BART's keys. `style` is that of the decoder's self-attention."""

    def __init__(
        self, config: Config, norms: NormStyle, style: AttentionStyle, has_bias: bool
    ) -> None:
        super().__init__(config, norms)
        self.style = style
        self.has_bias = has_bias
        self.hidden = config.size("d_model")
        self.heads = config.size("decoder_attention_heads")
        self.vocabulary_size = config.size("vocab_size")
        self.embedding = self.embedding_table(
            "shared", self.vocabulary_size, self.hidden, "vocabulary"
        )

    def plan_with(self, window: int, naming: Naming) -> ModelPlan:
        """Traces "encoder", "source" (which fills the cache of cross-attention) and "main"."""
        trace, config = self.trace, self.config
        programs = {"encoder": trace.program(trace.output_rows(self.encode()))}
        slots = [
            trace.cache_slot(self.heads, self.style)
            for _ in range(read_count(config, "decoder_layers"))
        ]
        source = last = trace.features(self.hidden)
        for index, slot in enumerate(slots):
            projected = self.source_keys_and_values(source, f"decoder.layers.{index}.cross_attn")
            last = trace.attention(None, projected, self.style, slot)
        programs["source"] = trace.program(last)
        programs["main"] = trace.program(self.decode(slots))

        keys = ["decoder_start_token_id"]
        if "forced_bos_token_id" in config:
            keys.append("forced_bos_token_id")
        start = tuple(config.token(key, self.vocabulary_size) for key in keys)
        state, size = tuple(trace.state), self.vocabulary_size
        return ModelPlan(
            programs, trace.weights, state, window, size, naming, source=SourceInput(start)
        )

    def source_keys_and_values(self, source: Value, name: str) -> list[Value]:
        widths = dict.fromkeys(("k_proj", "v_proj"), self.heads * self.style.head_size)
        return self.projections(source, name, widths, self.has_bias)

    def cross_attention(self, x: Value, name: str, slot: Slot) -> Value:
        queries = self.linear(x, f"{name}.q_proj", self.heads * self.style.head_size, self.has_bias)
        attended = self.trace.attention(
            queries, self.heads, replace(self.style, mask="cross"), slot
        )
        return self.linear(attended, f"{name}.o_proj", x.width, self.has_bias)

    @abstractmethod
    def encode(self) -> Value:
        """Traces the encoder, from its tokens to its last hidden states."""

    @abstractmethod
    def decode(self, slots: list[Slot]) -> Value:
        """Traces the decoder, from its tokens to the logits. Each layer has a slot in the cache."""
