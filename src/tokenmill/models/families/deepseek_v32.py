"""DeepSeek-V3.2 (arXiv:2512.02556): V3 in which a small indexer chooses what each token sees."""

from dataclasses import replace
from typing import ClassVar

from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.models import latent_attention
from tokenmill.models.config import Config
from tokenmill.models.families.deepseek_v3 import DeepseekV3
from tokenmill.models.family import Family
from tokenmill.models.latent_attention import INNER_EPSILON


class DeepseekV32(DeepseekV3):
    interleaves_indexer_rope: ClassVar[bool] = False
    runs_mtp = False  # An indexer cannot leave out the first place, which a head never fills.

    def read_config(self, config: Config) -> Config:
        if "layer_types" in config:
            config.choices("layer_types", ("indexed_attention", "deepseek_sparse_attention"))
        return super().read_config(config).with_defaults(q_lora_rank=1536, index_n_heads=64)

    def attention_style(self, is_sliding: bool) -> AttentionStyle:
        style = super().attention_style(is_sliding)
        if style.window or style.mask != "causal":
            raise self.config.error("sparse attention is causal, and takes no sliding window")
        return replace(style, mask="indices")

    def chosen_places(self, x: Value, query_source: Value, name: str, index: int) -> Value:
        """The release also turns queries and keys by a Hadamard matrix, and scales the scores.

        Neither changes their order, so both are left out.
        """
        config, trace, name = self.config, self.trace, f"{name}.indexer"
        heads, size = config.size("index_n_heads"), config.size("index_head_dim", 128)
        queries = self.linear(query_source, f"{name}.wq_b", heads * size)
        weight, bias = (self.vector(f"{name}.k_norm.{kind}", size) for kind in ("weight", "bias"))
        keys = trace.norm(
            self.linear(x, f"{name}.wk", size), size, INNER_EPSILON, True, weight, bias
        )
        is_interleaved = config.flag("indexer_rope_interleave", self.interleaves_indexer_rope)
        queries, keys = (
            trace.rope(value, self.rotation(is_sliding=False), size, is_interleaved)
            for value in (queries, keys)
        )
        head_weights = self.linear(x, f"{name}.weights_proj", heads, role="exact")
        return trace.emit(Indexer(queries, keys, head_weights, config.size("index_topk", 2048)))


GGUF = replace(
    latent_attention.GGUF,
    architecture="deepseek32",
    keys={
        **latent_attention.GGUF.keys,
        "index_n_heads": "attention.indexer.head_count",
        "index_head_dim": "attention.indexer.key_length",
        "index_topk": "attention.indexer.top_k",
    },
    tensors={
        **latent_attention.GGUF.tensors,
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.k_norm": "indexer.k_norm",
        "self_attn.indexer.weights_proj": "indexer.proj",
    },
)
FAMILY = Family(DeepseekV32, model_types=("deepseek_v32",), gguf=GGUF)
