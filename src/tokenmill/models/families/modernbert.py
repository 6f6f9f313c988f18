"""ModernBERT (arXiv:2412.13663): pre-norms, GeGLU, RoPE, and a two-way window in most layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import read_sliding_layers
from tokenmill.models.encoder import Encoder
from tokenmill.models.family import Family
from tokenmill.models.layer_types import layer_types_from_gguf, periodic_pattern
from tokenmill.models.layers import NormStyle, read_activation, read_count
from tokenmill.models.rope import read_rope

_NAMES = {
    "word_embeddings": "tok_embeddings",
    "self_attn.o_proj": "attn.Wo",
    "down_proj": "Wo",
}
_GGUF_TENSORS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.norm": "token_embd_norm",
    "mlp_norm": "ffn_norm",
    "final_norm": "output_norm",
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "classifier": "cls.output",
}
# The head of a masked language model, in a folder and in GGUF.
_IGNORED = (r"^(head|decoder|cls)\.",)
_FIRST_TOKEN = 2  # GGUF's number for that pooling.


class ModernBert(Encoder):
    def __init__(self, config: Config) -> None:
        # The published configs have these from BERT, and the reference reads neither.
        config.ignore("layer_norm_eps", "position_embedding_type")
        config.refuse("rope_scaling", unless=None)
        config = config.with_aliases(
            rope_theta="global_rope_theta", rope_local_base_freq="local_rope_theta"
        ).with_defaults(rope_theta=160_000, rope_local_base_freq=10_000)
        norms = NormStyle(config.number("norm_eps", 1e-5), layer_norm=True)
        super().__init__(config, norms, config.size("max_position_embeddings", 8192))
        if config.choice("classifier_pooling", ("cls", "mean"), "cls") == "mean":
            self.classifies_by = "mean"
        self._head_function = read_activation(config, "classifier_activation", "gelu")
        period = config.size("global_attn_every_n_layers", 3)
        layers = read_count(config, "num_hidden_layers")
        self._slides = read_sliding_layers(config, periodic_pattern(layers, period, first_full=0))
        if len(self._slides) != layers:
            raise config.error(f"layer_types must list {layers} layers")
        # local_attention spans both sides, and a window counts one side and the query's place.
        self._local = replace(self.style, window=config.size("local_attention", 128) // 2 + 1)
        self._rotations: dict[bool, Value] = {}

    def naming(self) -> Naming:
        qkv = dict.fromkeys((f"self_attn.{letter}_proj" for letter in "qkv"), self.hidden)
        gate_up = dict.fromkeys(("gate_proj", "up_proj"), self.config.size("intermediate_size"))
        fusions = fused("attn.Wqkv", qkv) | fused("Wi", gate_up)
        return Naming(_NAMES, fusions, aliases={r"^model\.": ""}, ignored=_IGNORED)

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        if self.config.flag("norm_bias", False):
            return super().norm(x, name)
        weight = self.vector(f"{name}.weight", x.width)
        return self.trace.norm(x, x.width, self.norms.epsilon, True, weight)

    def embed(self) -> Value:
        return self.norm(self.embed_tokens(), "embeddings.norm")

    def layer(self, x: Value, index: int) -> Value:
        trace, config, name = self.trace, self.config, f"layers.{index}"
        slides = self._slides[index]
        attended = self.attention(
            self.norm(x, f"{name}.attn_norm") if index else x,
            f"{name}.self_attn",
            self._local if slides else self.style,
            config.flag("attention_bias", False),
            self._rotation(slides),
        )
        x = trace.add(x, attended)
        output = self.gated_mlp(
            self.norm(x, f"{name}.mlp_norm"),
            f"{name}.mlp",
            config.size("intermediate_size"),
            read_activation(config, "hidden_activation", "gelu"),
            config.flag("mlp_bias", False),
        )
        return trace.add(x, output)

    def _rotation(self, slides: bool) -> Value:
        if slides not in self._rotations:
            rope = read_rope(self.config, self.style.head_size, self.window, slides)
            self._rotations[slides] = self.trace.rotation(rope.frequencies.tolist(), rope.scale)
        return self._rotations[slides]

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, "final_norm")

    def classifier(self, pooled: Value, classes: int) -> Value:
        has_bias = self.config.flag("classifier_bias", False)
        x = self.linear(pooled, "head.dense", self.hidden, has_bias, "exact")
        x = self.norm(self.trace.activate(x, self._head_function), "head.norm")
        return self.linear(x, "classifier", classes, True, "exact")

    def token_classifier(self, x: Value, classes: int) -> Value:
        return self.classifier(x, classes)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    pools_first = header.metadata.get("classifier.pooling_type") == _FIRST_TOKEN
    return {
        "norm_eps": config.get("rms_norm_eps"),
        "local_attention": config.get("sliding_window"),
        **dict.fromkeys(("rms_norm_eps", "sliding_window")),
        "layer_types": layer_types_from_gguf(header, config, period=3, first_full=0),
        "norm_bias": "output_norm.bias" in header.shapes,
        "classifier_bias": "cls.bias" in header.shapes,
        "classifier_pooling": "cls" if pools_first else "mean",
    }


_GGUF_KEYS = {
    "local_rope_theta": "rope.freq_base_swa",
    "hidden_activation": "hidden_activation",
    "classifier_activation": "classifier.activation",
}
FAMILY = Family(
    ModernBert,
    model_types=("modernbert",),
    gguf=GgufLayout("modern-bert", _GGUF_KEYS, _from_gguf, _GGUF_TENSORS, is_encoder=True),
)
