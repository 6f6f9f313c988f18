"""Qwen4-Exp: Qwen3.5 with several residual streams, sparse attention and n-gram embeddings.

Only the text model is run.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufSources, GgufTensor, fused_tensor
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.ngram_embed import LARGEST_VOCABULARY, NGramEmbed
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.stream_gate import StreamGate
from tokenmill.models.config import Config
from tokenmill.models.delta_net_gguf import GGUF
from tokenmill.models.families.qwen3_5 import Qwen35
from tokenmill.models.family import Family
from tokenmill.models.layers import read_count
from tokenmill.models.ngram_hashes import NGramHashes, read_ngram_hashes

logger = logging.getLogger(__name__)

_ONLY_TABLE = "model.ngram_embedding"
"""The module of a GGUF file's n-gram table, which belongs to no layer."""
_CONNECTIONS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn"}


class Qwen4Exp(Qwen35):
    runs_mtp = False  # Its head reads several residual streams.

    def tower(self, config: Config) -> None:
        return None

    def read_config(self, config: Config) -> Config:
        config = config.text_part()
        config.refuse("indexer_kv_heads", unless=1)
        if config.overrides.sliding_window is not None:
            raise config.error("a model with sparse attention takes no sliding window")
        if isinstance(kinds := config.values.get("layer_types"), list):
            kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
            config = config.with_values(layer_types=kinds)
        return super().read_config(config.with_defaults(partial_rotary_factor=1.0))

    def naming(self) -> Naming:
        naming, constants = super().naming(), {}
        for index, hashes in self._hashes.items():
            name = f"model.layers.{index}.ple.ple_embedding"
            constants[f"{name}.layer_multipliers"] = hashes.multipliers
            constants[f"{name}.ngram_heads_offsets"] = hashes.starts
            constants[f"{name}.ngram_heads_vocab_sizes"] = hashes.sizes
        return replace(
            naming,
            fusions={**naming.fusions, **fused("index_qk_proj", self._indexer_widths)},
            adds_one=rf"{naming.adds_one}|hc_norm\.|ple\.norm_",
            ignored=naming.ignored if self._is_sparse else (*naming.ignored, r"\.indexer\."),
            constants=constants,
        )

    @property
    def streams(self) -> int:
        return read_count(self.config, "hc_count", 4)

    @property
    def _is_sparse(self) -> bool:
        return bool(self.config.values.get("indexer_compress_ratio") != 0)

    def embed(self) -> Value:
        return self.trace.emit(MixStreams(super().embed(), self.shape.hidden, self.streams))

    def final_norm(self, x: Value) -> Value:
        return self._read_streams(x, "model.hyper_connection_mixer", is_written=False)[0]

    def layer(self, x: Value, index: int) -> Value:
        """x holds all streams: [tokens, streams * hidden]."""
        trace, name, hidden = self.trace, f"model.layers.{index}", self.shape.hidden

        def write(streams: Value, output: Value, weights: Value) -> Value:
            return trace.add(streams, trace.emit(MixStreams(output, hidden, self.streams, weights)))

        if index in self._hashes:
            x = trace.add(x, self._per_layer_embedding(x, f"{name}.ple", self._hashes[index]))
        read, writes = self._read_streams(x, f"{name}.attn_hyper_connection")
        mixed, output_layer = self.token_mixer(read, name, index)
        has_bias = self.options.output_bias and self._has_attention(index)
        x, writes, mixed = self.keep_output_rows(index, x, writes, mixed)
        x = write(x, self.linear(mixed, output_layer, hidden, has_bias), writes)
        read, writes = self._read_streams(x, f"{name}.mlp_hyper_connection")
        return write(x, self.mlp(read, f"{name}.mlp", index), writes)

    def _read_streams(self, x: Value, name: str, is_written: bool = True) -> list[Value]:
        """A block's input, which is a gated mean of the streams, and its weight in each of them."""
        trace, share = self.trace, 1 / self.streams
        widths = {"input_mix_weight_down": self.config.size("hc_lowrank", 320)}
        if is_written:
            widths["block_inject_weight"] = self.streams
        normed = self._norm_streams(x, f"{name}.hc_norm")
        narrow, *writes = self.projections(normed, name, widths, has_bias=False)
        narrow = trace.activate(narrow, "silu", before=share)
        gates = self.linear(narrow, f"{name}.input_mix_weight_up", x.width)
        gated = trace.multiply(normed, trace.activate(gates, "sigmoid", after=share))
        read = trace.emit(MixStreams(gated, self.shape.hidden, 1))
        return [read, *(trace.activate(logits, "sigmoid", share, 2) for logits in writes)]

    def _norm_streams(self, x: Value, name: str) -> Value:
        weight = self.vector(f"{name}.weight", x.width)
        return self.trace.norm(x, self.shape.hidden, self.norms.epsilon, weight=weight)

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        if self._is_sparse and self._has_attention(index):
            self._places = self._choose_places(x, f"{name}.self_attn.indexer")
        return super().token_mixer(x, name, index)

    def attention(self, projected: list[Value], name: str, index: int) -> Value:
        if not self._is_sparse:
            return super().attention(projected, name, index)
        queries, keys, values = projected
        rotation, size = self.rotation(is_sliding=False), self.shape.head_size
        queries = self.trace.rope(self.qk_norm(queries, f"{name}.q_norm"), rotation, size)
        keys = self.trace.rope(self.qk_norm(keys, f"{name}.k_norm"), rotation, size)
        style = replace(self.attention_style(is_sliding=False), mask="indices")
        return self.trace.emit(
            Attention(queries, keys, values, self.shape.kv_heads, style, mask_input=self._places)
        )

    @property
    def _indexer_widths(self) -> dict[str, int]:
        heads, size = self.config.size("indexer_n_heads"), self.config.size("indexer_head_dim")
        return {"index_queries": heads * size, "index_keys": size}

    def _choose_places(self, x: Value, name: str) -> Value:
        """The tokens of the best blocks, and of the unfinished one. A block's key is a mean."""
        trace, config = self.trace, self.config
        stride = config.size("indexer_compress_ratio")
        blocks, rest = divmod(config.size("indexer_budget"), stride)
        if rest:
            raise config.error("indexer_budget must be a multiple of indexer_compress_ratio")
        queries, keys = self.projections(x, name, self._indexer_widths, has_bias=False)
        size = keys.width
        queries = self.norm(queries, f"{name}.q_layernorm", size)
        queries = trace.rope(queries, self.rotation(is_sliding=False), size)
        keys = self.norm(trace.emit(Compress(keys, stride)), f"{name}.k_layernorm")
        keys = trace.rope(keys, self._block_rotation, size)
        return trace.emit(Indexer(queries, keys, None, blocks, stride, lists_blocks=True))

    @cached_property
    def _block_rotation(self) -> Value:
        """In the row of a block's last token, the angles of its first."""
        rope, offset = self.rope(is_sliding=False), 1 - self.config.size("indexer_compress_ratio")
        return self.trace.emit(
            Rotation(tuple(rope.frequencies.tolist()), rope.scale, offset=offset)
        )

    @cached_property
    def _hashes(self) -> dict[int, NGramHashes]:
        """By the index of each layer that has n-gram embeddings. The config counts from 1."""
        config = self.config
        numbers = sorted(set(config.whole_numbers("ple_layer_ids")))
        if not all(1 <= number <= self.shape.layers for number in numbers):
            raise config.error(f"ple_layer_ids must be from 1 to {self.shape.layers}")
        return {own - 1: read_ngram_hashes(config, place) for place, own in enumerate(numbers)}

    def _per_layer_embedding(self, x: Value, name: str, hashes: NGramHashes) -> Value:
        """What the latest n-grams add to each stream (Engram; Cheng et al., 2026)."""
        trace, hidden = self.trace, self.shape.hidden
        embedded = self._embed_ngrams(f"{name}.ple_embedding.ngram_embedding", hashes)
        widths = {"key_proj": x.width, "value_proj": hidden}
        keys, value = self.projections(embedded, name, widths, has_bias=False)
        queries = self._norm_streams(x, f"{name}.norm_query")
        keys = self._norm_streams(keys, f"{name}.norm_key")
        gates = trace.emit(StreamGate(queries, keys, hidden))
        gated = trace.emit(MixStreams(value, hidden, self.streams, gates))
        taps = self.config.size("ple_conv_kernel_size", 4)
        kernel = self.vector(f"{name}.conv1d.weight", x.width * taps)
        normed = self._norm_streams(gated, f"{name}.norm_conv")
        convolved = trace.emit(Convolve(normed, kernel, taps, dilation=len(hashes.multipliers)))
        return trace.add(gated, trace.activate(convolved, "silu"))

    def _embed_ngrams(self, name: str, hashes: NGramHashes) -> Value:
        trace, config = self.trace, self.config
        if self.vocabulary_size > LARGEST_VOCABULARY:
            raise config.error(f"n-grams take a vocabulary of up to {LARGEST_VOCABULARY} tokens")
        width, rest = divmod(config.size("ple_embed_dim", self.shape.hidden), len(hashes.sizes))
        if rest:
            raise config.error("ple_embed_dim must be a multiple of the number of n-gram heads")
        ends = config.values.get("eos_token_id")
        first_end = config.with_values(
            eos_token_id=ends[0] if isinstance(ends, list) and ends else ends
        )
        shards = self._table_shards(name, hashes.table_rows)
        embed = NGramEmbed(
            tuple(trace.weight({f"{shard}.weight": rows}, width) for shard, rows in shards.items()),
            hashes.multipliers,
            hashes.starts,
            hashes.sizes,
            separator=first_end.token("eos_token_id", self.vocabulary_size),
        )
        return trace.emit(embed)

    def _table_shards(self, name: str, rows: int) -> dict[str, int]:
        """The modules that hold the table, each with its rows."""
        if "ngram_table_rows" in self.config:
            return {_ONLY_TABLE: rows}
        spellings = (name, name.replace("model.", "model.language_model.", 1))
        if any(f"{own}.weight" in self.config.overrides.stored_tensors for own in spellings):
            return {name: rows}
        size = -(-rows // read_count(self.config, "split_ngram_parts", 512))
        starts = enumerate(range(0, rows, size))
        return {f"{name}.shard_{number}": min(size, rows - start) for number, start in starts}


def _config_from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    found = GGUF.config(header, config) | {"output_gate_type": "sigmoid"}
    keys = ("attention.compress_ratios", "ple.layers", "embedding_length_per_layer_input")
    stored = Config({key: header.metadata.get(key) for key in keys}, "The GGUF file")
    ratios = stored.whole_numbers("attention.compress_ratios", len(found["layer_types"]))
    kinds = zip(found["layer_types"], ratios, strict=False)
    strides = {ratio for kind, ratio in kinds if kind == "full_attention"}
    if len(strides) != 1:
        raise stored.error("attention.compress_ratios must give all attention one size of block")
    found["indexer_compress_ratio"] = strides.pop()
    if not found["indexer_compress_ratio"]:
        # The converter writes this when transformers has renamed the config's kinds of layer.
        logger.warning(
            "The GGUF file gives no size of block for sparse attention. As in llama.cpp, its "
            "attention is dense, which departs from the model's after %s tokens.",
            config.get("indexer_budget"),
        )
    if layers := stored.whole_numbers("ple.layers"):
        table = header.shapes.get("per_layer_token_embd.weight")
        if len(layers) > 1 or table is None:
            raise stored.error("ple.layers must name the one layer of per_layer_token_embd.weight")
        sizes = Config(config, "The GGUF file")
        heads = (sizes.size("ngram_size") - 1) * sizes.size("heads_per_ngram")
        found["ple_layer_ids"], found["ngram_table_rows"] = [layers[0] + 1], table[0]
        found["ple_embed_dim"] = heads * table[-1]
    return found


def _gguf_sources(values: Mapping[str, Any]) -> GgufSources:
    """Newer files hold both products of the normalized streams in one tensor."""
    config = Config(values, "The GGUF file")
    merged: dict[str, GgufTensor] = {}
    for own, stored in _CONNECTIONS.items():
        widths = {
            f"{own}.input_mix_weight_down.weight": read_count(config, "hc_lowrank"),
            f"{own}.block_inject_weight.weight": read_count(config, "hc_count"),
        }
        merged |= fused_tensor(f"{stored}_down_inject.weight", widths)
    return [*GGUF.sources(values), merged]


def _gguf_tensors() -> dict[str, str]:
    tensors = {
        _ONLY_TABLE: "per_layer_token_embd",
        "self_attn.indexer.index_queries": "indexer.q_proj",
        "self_attn.indexer.index_keys": "indexer.k_proj",
        "self_attn.indexer.q_layernorm": "indexer.q_norm",
        "self_attn.indexer.k_layernorm": "indexer.k_norm",
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
    }
    for part in ("norm_key", "norm_query", "norm_conv", "conv1d"):
        tensors[f"ple.{part}"] = f"ple_{part}"
    for own, stored in (_CONNECTIONS | {"model.hyper_connection_mixer": "output_hc"}).items():
        tensors[f"{own}.hc_norm"] = f"{stored}_norm"
        tensors[f"{own}.input_mix_weight_down"] = f"{stored}_down"
        tensors[f"{own}.input_mix_weight_up"] = f"{stored}_up"
        tensors[f"{own}.block_inject_weight"] = f"{stored}_inject"
    return tensors


_GGUF_KEYS = {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "eos_token_id": "ple.eos_token_id",
    "ngram_multipliers": "ple.layer_multipliers",
    "ngram_head_offsets": "ple.head_offsets",
    "ngram_head_sizes": "ple.head_vocab_sizes",
}

FAMILY = Family(
    Qwen4Exp,
    model_types=("qwen4_exp", "qwen4_exp_text"),
    gguf=replace(
        GGUF,
        architecture="qwen4exp",
        keys={**GGUF.keys, **_GGUF_KEYS},
        config=_config_from_gguf,
        tensors={**GGUF.tensors, **_gguf_tensors()},
        sources=_gguf_sources,
        accepted_keys=(*GGUF.accepted_keys, "ple.image_token_id", "embedding_length_out"),
    ),
)
