"""GLM-5: DeepSeek-V3.2's layers. From 5.2 on, several share one indexer (arXiv:2603.12201)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.deepseek_moe import read_amount, read_layer_choices
from tokenmill.models.families.deepseek_v32 import GGUF, DeepseekV32
from tokenmill.models.families.glm4_moe_lite import GLM_DEFAULTS
from tokenmill.models.family import Family
from tokenmill.models.latent_attention import latent_from_gguf

_KINDS = {"F": "full", "S": "shared"}
_CONTEXT_OF_5_2 = 2**20


class GlmMoeDsa(DeepseekV32):
    interleaves_indexer_rope = True
    _latest_places: Value

    def read_config(self, config: Config) -> Config:
        config = config.with_defaults(**GLM_DEFAULTS, q_lora_rank=2048, index_n_heads=32)
        return super().read_config(config)

    def naming(self) -> Naming:
        """Some checkpoints repeat an indexer in the layers that share it."""
        sharing = (index for index, has_own in enumerate(self._has_indexer) if not has_own)
        unused = tuple(rf"\.{index}\.(self_attn\.)?indexer\." for index in sharing)
        return super().naming().extended({}, unused)

    def chosen_places(self, x: Value, query_source: Value, name: str, index: int) -> Value:
        if self._has_indexer[index]:
            self._latest_places = super().chosen_places(x, query_source, name, index)
        elif index == 0:
            raise self.config.error("the first layer needs an indexer of its own")
        return self._latest_places

    @cached_property
    def _has_indexer(self) -> list[bool]:
        """For each layer, from a list, a pattern such as "FSSF", or else a period."""
        config, layers = self.config, self.shape.layers
        period = max(1, read_amount(config, "index_topk_freq", 1))
        offset = read_amount(config, "index_skip_topk_offset", 2)
        pattern = config.values.get("index_topk_pattern")
        if isinstance(pattern, str):
            pattern = [_KINDS.get(letter, letter) for letter in pattern]
        config = config.with_defaults(indexer_types=pattern)
        if "indexer_types" not in config:
            return [max(index - offset + 1, 0) % period == 0 for index in range(layers)]
        kinds = read_layer_choices(config, "indexer_types", ("full", "shared"), layers)
        return [kind == "full" for kind in kinds]


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    found = latent_from_gguf(header, config)
    if "attention.indexer.types" in header.metadata:
        flags = header.per_layer("attention.indexer.types")
        return found | {"indexer_types": ["full" if flag else "shared" for flag in flags]}
    if config.get("max_position_embeddings") == _CONTEXT_OF_5_2:  # Its first files lack the key.
        return found | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return found


FAMILY = Family(
    GlmMoeDsa,
    model_types=("glm_moe_dsa",),
    gguf=replace(GGUF, architecture="glm-dsa", config=_from_gguf),
)
