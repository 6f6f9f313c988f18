"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT, for embeddings and for classes."""

from dataclasses import dataclass

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Activation, AttentionStyle, Value
from tokenmill.ir.plan import ModelPlan, Pooling
from tokenmill.models.builder import Builder, NormStyle, head_size_of, read_activation, read_count
from tokenmill.models.config import Config
from tokenmill.models.pooling import pooled_plan, pooling_of

_ALIASES = {r"^(bert|roberta|distilbert)\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
_IGNORED = (r"^(pooler|cls|lm_head|vocab_\w+)\.", r"(position|token_type)_ids$")
_BERT_NAMES = {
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
_DISTILLED_NAMES = {
    "layers": "transformer.layer",
    "self_attn": "attention",
    **{f"{letter}_proj": f"{letter}_lin" for letter in "qkv"},
    "o_proj": "out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp.up_proj": "ffn.lin1",
    "mlp.down_proj": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


@dataclass(frozen=True)
class _Variant:
    names: dict[str, str]
    head: tuple[str, Activation, str]
    """The classifier's first layer, its activation, and its last layer."""
    position_offset: int = 0
    has_token_types: bool = True


def plan(config: Config) -> ModelPlan:
    return _plan(config, _Variant(_BERT_NAMES, ("pooler.dense", "tanh", "classifier")))


def plan_roberta(config: Config) -> ModelPlan:
    offset = config.size("pad_token_id", 1) + 1
    return _plan(
        config, _Variant(_BERT_NAMES, ("classifier.dense", "tanh", "classifier.out_proj"), offset)
    )


def plan_distilled(config: Config) -> ModelPlan:
    config = config.with_aliases(
        hidden_size="dim",
        num_hidden_layers="n_layers",
        num_attention_heads="n_heads",
        intermediate_size="hidden_dim",
        hidden_act="activation",
    )
    return _plan(
        config,
        _Variant(_DISTILLED_NAMES, ("pre_classifier", "relu", "classifier"), has_token_types=False),
    )


def _plan(config: Config, variant: _Variant) -> ModelPlan:
    config.choice("position_embedding_type", ("absolute",), "absolute")
    config.refuse("is_decoder", unless=False)
    model = Builder(config, NormStyle(config.number("layer_norm_eps", 1e-12), centers=True))
    trace = model.trace
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    size, positions = config.size("vocab_size"), config.size("max_position_embeddings", 512)
    if positions <= variant.position_offset:
        raise config.error("max_position_embeddings leaves no position for a token")

    x = trace.embed(model.lookup("embeddings.word_embeddings", size, hidden, "vocabulary"))
    if variant.has_token_types:
        table = model.lookup(
            "embeddings.token_type_embeddings", config.size("type_vocab_size", 2), hidden
        )
        x = trace.add(x, trace.embed(table, "token_types"))
    table = model.lookup("embeddings.position_embeddings", positions, hidden)
    x = trace.add(x, trace.embed(table, "positions", variant.position_offset))
    x = model.norm(x, "embeddings.LayerNorm")

    head_size = head_size_of(config, hidden, heads)
    function = read_activation(config, "hidden_act", "gelu")
    style = AttentionStyle(head_size, head_size**-0.5, "whole")
    for index in range(read_count(config, "num_hidden_layers")):
        name = f"layers.{index}"
        # These inputs have outliers. Rounding them to 8 bits doubles the error of an embedding.
        attended = model.self_attention(
            x, f"{name}.self_attn", heads, style, has_bias=True, input_role="exact"
        )
        x = model.norm(trace.add(x, attended), f"{name}.attention_norm")
        fed = model.plain_mlp(
            x, f"{name}.mlp", config.size("intermediate_size"), function, has_bias=True
        )
        x = model.norm(trace.add(x, fed), f"{name}.mlp_norm")

    def classify(pooled: Value, count: int) -> Value:
        first, activation, last = variant.head
        inner = trace.activate(model.linear(pooled, first, hidden, True, "exact"), activation)
        return model.linear(inner, last, count, True, "exact")

    pooling = pooling_of(config, "first") or Pooling("mean")
    naming = Naming(variant.names, aliases=_ALIASES, ignored=_IGNORED)
    return pooled_plan(
        model, x, pooling, positions - variant.position_offset, size, naming, classify
    )
