"""DistilBERT (arXiv:1910.01108): BERT under other names, without token types."""

from collections.abc import Mapping
from typing import ClassVar

from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.families.bert import Bert
from tokenmill.models.family import Family


class DistilBert(Bert):
    names: ClassVar[Mapping[str, str]] = {
        "layers": "transformer.layer",
        "self_attn": "attention",
        **{f"{letter}_proj": f"{letter}_lin" for letter in "qkv"},
        "o_proj": "out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp.up_proj": "ffn.lin1",
        "mlp.down_proj": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }
    has_token_types = False

    def __init__(self, config: Config) -> None:
        config = config.with_aliases(
            hidden_size="dim",
            num_hidden_layers="n_layers",
            num_attention_heads="n_heads",
            intermediate_size="hidden_dim",
            hidden_act="activation",
        )
        super().__init__(config)

    def classifier(self, pooled: Value, classes: int) -> Value:
        inner = self.linear(pooled, "pre_classifier", self.hidden, True, "exact")
        return self.linear(self.trace.activate(inner, "relu"), "classifier", classes, True, "exact")


FAMILY = Family(DistilBert, model_types=("distilbert",))
