"""MPNet (arXiv:2004.09297): RoBERTa without token types, and with T5's relative position bias."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from tokenmill.ir.ops.attention import DistanceBias
from tokenmill.models.config import Config
from tokenmill.models.families.roberta import Roberta
from tokenmill.models.family import Family
from tokenmill.models.position_buckets import position_buckets

_BUCKETS, _FURTHEST = 32, 128


class MpNet(Roberta):
    names: ClassVar[Mapping[str, str]] = {
        **Roberta.names,
        **{f"self_attn.{letter}_proj": f"attention.attn.{letter}" for letter in "qkvo"},
        "attention_norm": "attention.LayerNorm",
    }
    has_token_types = False

    def __init__(self, config: Config) -> None:
        # The reference has both the padding token and the number of buckets as constants.
        config.refuse("relative_attention_num_buckets", unless=_BUCKETS)
        super().__init__(config.with_values(pad_token_id=1))
        weight = self.vector("encoder.relative_attention_bias.weight", _BUCKETS * self.heads)
        bias = DistanceBias(weight, position_buckets(_BUCKETS, _FURTHEST, is_bidirectional=True))
        self.style = replace(self.style, distance_bias=bias)


FAMILY = Family(MpNet, model_types=("mpnet",))
