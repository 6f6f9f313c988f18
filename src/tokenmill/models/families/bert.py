"""BERT (arXiv:1810.04805), for embeddings and for classes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.encoder import Encoder
from tokenmill.models.family import Family
from tokenmill.models.layers import NormStyle, read_activation

_ALIASES = {
    r"^(bert|roberta|distilbert|mpnet|nomic_bert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
_IGNORED = (r"^(pooler|cls|lm_head|vocab_\w+)\.", r"(position|token_type)_ids$")
GGUF_TENSORS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention_norm": "attn_output_norm",
    "mlp_norm": "layer_output_norm",
    **dict.fromkeys(("pooler.dense", "pre_classifier"), "cls"),
    "classifier": "cls.output",
}


class Bert(Encoder):
    names: ClassVar[Mapping[str, str]] = {
        "layers": "encoder.layer",
        "self_attn.q_proj": "attention.self.query",
        "self_attn.k_proj": "attention.self.key",
        "self_attn.v_proj": "attention.self.value",
        "self_attn.o_proj": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up_proj": "intermediate.dense",
        "mlp.down_proj": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    has_token_types = True

    def __init__(self, config: Config, position_offset: int = 0) -> None:
        config.choice("position_embedding_type", ("absolute",), "absolute")
        config.refuse("is_decoder", unless=False)
        window = config.size("max_position_embeddings", 512) - position_offset
        if window <= 0:
            raise config.error("max_position_embeddings leaves no position for a token")
        norms = NormStyle(config.number("layer_norm_eps", 1e-12), layer_norm=True)
        super().__init__(config, norms, window)
        self.position_offset = position_offset

    def naming(self) -> Naming:
        return Naming(self.names, aliases=_ALIASES, ignored=_IGNORED)

    def embed(self) -> Value:
        x = self.embed_tokens()
        if self.has_token_types:
            count = self.config.size("type_vocab_size", 2)
            table = self.embedding_table("embeddings.token_type_embeddings", count, self.hidden)
            x = self.trace.add(x, self.trace.embed(table, "token_types"))
        return self.norm(self.add_positions(x), "embeddings.LayerNorm")

    def add_positions(self, x: Value) -> Value:
        offset = self.position_offset
        rows = self.window + offset
        table = self.embedding_table("embeddings.position_embeddings", rows, self.hidden)
        return self.trace.add(x, self.trace.embed(table, "positions", offset))

    def layer(self, x: Value, index: int) -> Value:
        trace, name = self.trace, f"layers.{index}"
        attended = self.token_mixer(x, f"{name}.self_attn")
        x = self.norm(trace.add(x, attended), f"{name}.attention_norm")
        return self.norm(trace.add(x, self.mlp(x, f"{name}.mlp")), f"{name}.mlp_norm")

    def token_mixer(self, x: Value, name: str) -> Value:
        return self.attention(x, name, self.style, has_bias=True)

    def mlp(self, x: Value, name: str) -> Value:
        function = read_activation(self.config, "hidden_act", "gelu")
        return self.plain_mlp(x, name, self.config.size("intermediate_size"), function, True)

    def classifier(self, pooled: Value, classes: int) -> Value:
        inner = self.linear(pooled, "pooler.dense", self.hidden, True, "exact")
        return self.linear(self.trace.activate(inner, "tanh"), "classifier", classes, True, "exact")


def embeddings_from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    types = header.shapes.get("token_types.weight", ())
    return {
        "layer_norm_eps": config.get("rms_norm_eps"),
        "rms_norm_eps": None,
        # llama.cpp drops an axis of one row.
        "type_vocab_size": types[0] if len(types) == 2 else 1,
    }


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """RoBERTa's files are BERT's, since the converter drops the positions that it skips."""
    entries = embeddings_from_gguf(header, config) | {"rope_theta": None}
    entries |= {"partial_rotary_factor": None}
    if "token_types.weight" not in header.shapes:
        entries["model_type"] = "distilbert"
    return entries


FAMILY = Family(
    Bert,
    model_types=("bert",),
    gguf=GgufLayout("bert", config=_from_gguf, tensors=GGUF_TENSORS, is_encoder=True),
    fallback_heads=("ForCausalLM", "LMHeadModel"),
)
