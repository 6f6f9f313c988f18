"""RoBERTa (arXiv:1907.11692): BERT whose positions start after the padding token's id."""

from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.families.bert import Bert
from tokenmill.models.family import Family


class Roberta(Bert):
    def __init__(self, config: Config) -> None:
        super().__init__(config, position_offset=config.size("pad_token_id", 1) + 1)

    def classifier(self, pooled: Value, classes: int) -> Value:
        inner = self.linear(pooled, "classifier.dense", self.hidden, True, "exact")
        inner = self.trace.activate(inner, "tanh")
        return self.linear(inner, "classifier.out_proj", classes, True, "exact")


FAMILY = Family(Roberta, model_types=("roberta",), fallback_heads=("ForCausalLM",))
