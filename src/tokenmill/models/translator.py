"""What encoder-decoder models share.

The encoder's output begins each sequence. Its rows store the keys and values of cross-attention, in
the same pages in which the later rows store those of self-attention.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import AttentionStyle, Slot, Value
from tokenmill.ir.plan import ModelPlan, SourceInput
from tokenmill.models.builder import Builder, NormStyle, read_count
from tokenmill.models.config import Config


class Translator(Builder, ABC):
    """The config has BART's keys."""

    def __init__(
        self, config: Config, norms: NormStyle, style: AttentionStyle, has_bias: bool
    ) -> None:
        super().__init__(config, norms)
        self.style = style
        self.has_bias = has_bias
        self.hidden = config.size("d_model")
        self.heads = config.size("decoder_attention_heads")
        self.vocabulary_size = config.size("vocab_size")
        self.embedding = self.lookup("shared", self.vocabulary_size, self.hidden, "vocabulary")

    def plan(self, window: int, naming: Naming) -> ModelPlan:
        trace, config = self.trace, self.config
        programs = {"encoder": trace.program(trace.output_rows(self.encode()))}
        slots = [
            trace.cache_slot(self.heads, self.style)
            for _ in range(read_count(config, "decoder_layers"))
        ]
        source = last = trace.features(self.hidden)
        widths = dict.fromkeys(("k_proj", "v_proj"), self.heads * self.style.head_size)
        for index, slot in enumerate(slots):
            projected = self.project_apart(
                source, f"decoder.layers.{index}.cross_attn", widths, self.has_bias
            )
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

    def cross_attention(self, x: Value, name: str, slot: Slot) -> Value:
        queries = self.linear(x, f"{name}.q_proj", self.heads * self.style.head_size, self.has_bias)
        mixed = self.trace.attention(queries, self.heads, replace(self.style, reach="source"), slot)
        return self.linear(mixed, f"{name}.o_proj", x.width, self.has_bias)

    @abstractmethod
    def encode(self) -> Value: ...

    @abstractmethod
    def decode(self, slots: list[Slot]) -> Value:
        """Up to the logits."""
