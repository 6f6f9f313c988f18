"""Whisper (Radford et al., arXiv:2212.04356)."""

from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Slot, Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.plan import AudioInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.encoder_decoder import FAIRSEQ_RENAMES, EncoderDecoder
from tokenmill.models.family import Family
from tokenmill.models.layers import NormStyle, head_size_of, read_activation, read_count

_TAPS = 3
_NAMING = Naming(
    renames=FAIRSEQ_RENAMES,
    aliases={r"^model\.": "", r"^(decoder\.embed_tokens|proj_out)\.": "shared."},
    channels_last=r"conv\d\.weight$",
)


class Whisper(EncoderDecoder):
    def __init__(self, config: Config) -> None:
        config.refuse("tie_word_embeddings", unless=True)
        config.refuse("is_encoder_decoder", unless=True)
        config.refuse("scale_embedding", unless=False)
        size = head_size_of(config, config.size("d_model"), config.size("decoder_attention_heads"))
        norms, style = NormStyle(1e-5, layer_norm=True), AttentionStyle(size, size**-0.5)
        super().__init__(config, norms, style, has_bias=True)
        self.audio = AudioInput(config.size("num_mel_bins"), config.size("max_source_positions"))
        self.window = config.size("max_target_positions")

    def plan(self) -> ModelPlan:
        return replace(self.plan_with(self.window, _NAMING), task="transcribe", audio=self.audio)

    def encode(self) -> Value:
        heads = self.config.size("encoder_attention_heads")
        size = head_size_of(self.config, self.hidden, heads)
        style = replace(self.style, head_size=size, scale=size**-0.5, mask="bidirectional")
        x = self._with_positions(self._convolutions(), "encoder", self.audio.rows)
        for index in range(read_count(self.config, "encoder_layers")):
            name = f"encoder.layers.{index}"
            x = self._self_attention(x, f"{name}.self_attn", style, None)
            x = self._mlp(x, name, "encoder_ffn_dim")
        return self.norm(x, "encoder.layer_norm")

    def decode(self, slots: list[Slot]) -> Value:
        trace = self.trace
        x = self._with_positions(trace.embed(self.embedding), "decoder", self.window)
        for index, slot in enumerate(slots):
            name = f"decoder.layers.{index}"
            x = self._self_attention(x, f"{name}.self_attn", self.style, slot)
            normed = self.norm(x, f"{name}.cross_attn_layer_norm")
            x = trace.add(x, self.cross_attention(normed, f"{name}.cross_attn", slot))
            x = self._mlp(x, name, "decoder_ffn_dim")
        return trace.linear(self.norm(trace.output_rows(x), "decoder.layer_norm"), self.embedding)

    def source_keys_and_values(self, source: Value, name: str) -> list[Value]:
        return [
            self.linear(source, f"{name}.k_proj", self.hidden),
            self.linear(source, f"{name}.v_proj", self.hidden, has_bias=True),
        ]

    def _convolutions(self) -> Value:
        """Two convolutions of three taps, the second with a stride of 2, as matrix products.

        A row has five frames (see `AudioInput`), which give the three inputs of the second.
        """
        trace, bins = self.trace, self.audio.mel_bins
        frames, has_previous = trace.features(5 * bins + 1).split(5 * bins, 1)
        taps = []
        for first in range(_TAPS):
            neighbours = replace(frames, start=first * bins, width=_TAPS * bins)
            convolved = self.linear(neighbours, "encoder.conv1", self.hidden, True, "exact")
            taps.append(trace.activate(convolved, "gelu"))
        joined = trace.multiply(taps[0], has_previous)  # The second one pads its input with zeros.
        for tap in taps[1:]:
            joined = trace.emit(Concatenate(joined, tap))
        return trace.activate(self.linear(joined, "encoder.conv2", self.hidden, True), "gelu")

    def _with_positions(self, x: Value, side: str, rows: int) -> Value:
        table = self.embedding_table(f"{side}.embed_positions", rows, self.hidden)
        return self.trace.add(x, self.trace.embed(table, "positions"))

    def _self_attention(
        self, x: Value, name: str, style: AttentionStyle, slot: Slot | None
    ) -> Value:
        """Only the keys have no bias, so they are a product of their own."""
        normed = self.norm(x, f"{name}_layer_norm")
        widths = dict.fromkeys(("q_proj", "v_proj"), self.hidden)
        queries, values = self.projections(normed, name, widths, has_bias=True)
        keys = self.linear(normed, f"{name}.k_proj", self.hidden)
        attended = self.trace.attention(queries, [keys, values], style, slot)
        return self.trace.add(x, self.linear(attended, f"{name}.o_proj", self.hidden, True))

    def _mlp(self, x: Value, name: str, width_key: str) -> Value:
        function = read_activation(self.config, "activation_function", "gelu")
        normed, width = self.norm(x, f"{name}.final_layer_norm"), self.config.size(width_key)
        return self.trace.add(x, self.plain_mlp(normed, f"{name}.mlp", width, function, True))


FAMILY = Family(
    Whisper, model_types=("whisper",), fallback_heads=("ForCausalLM", "ForAudioClassification")
)
