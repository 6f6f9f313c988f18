"""DeepSeek-V4: several residual streams, and attention over a window and compressed blocks."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.rope import Rope as RopeOp
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router
from tokenmill.ir.ops.stream_weights import StreamWeights
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import Family
from tokenmill.models.layers import read_count
from tokenmill.models.moe import ExpertOptions, read_top_k, routed_experts, router_logits
from tokenmill.models.rope import Rope, read_rope
from tokenmill.models.unread_keys import check_unread_keys

_SLIDING = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_DENSE = "heavily_compressed_attention"
_SCORINGS: dict[str, Literal["sqrt_softplus", "sigmoid"]] = {
    "sqrtsoftplus": "sqrt_softplus",
    "sigmoid": "sigmoid",
}
_GGUF_SCORINGS = {2: "sigmoid", 4: "sqrtsoftplus"}

# From the names in DeepSeek's checkpoints to those of transformers' modules. They apply in turn.
_ALIASES = {
    r"^(model\.)?embed\.": "model.embed_tokens.",
    r"^(model\.)?head\.": "lm_head.",
    r"^(model\.)?hc_head_": "model.hc_head.hc_",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"attn\.indexer\.(compressor\.)?": "attn.compressor.indexer.",
    r"indexer\.weights_proj\.": "indexer.scorer.weights_proj.",
    r"(attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.attn_sink$": ".sinks",
    r"\.ape$": ".position_bias",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


class _Compression(NamedTuple):
    stride: int
    """The tokens of a block. It is 0 in a layer that has only the window."""
    is_sparse: bool
    """Whether blocks overlap and an indexer chooses among them."""


class DeepseekV4(Decoder):
    def read_config(self, config: Config) -> Config:
        config.refuse("num_key_value_heads", unless=1)
        config.refuse("topk_method", unless="noaux_tc")
        config.refuse("attention_bias", unless=False)
        config.refuse("mlp_bias", unless=False)
        if config.overrides.sliding_window is not None:
            raise config.error("a model with compressed attention takes no other sliding window")
        config = config.with_aliases(num_experts="n_routed_experts")
        return config.with_defaults(num_key_value_heads=1, head_dim=512, hc_mult=4)

    def naming(self) -> Naming:
        unused = [r"^(model\.)?mtp\.", r"^(vision\.|aligner\.|image_)", r"(bias|probs_b)_vl\b"]
        hashed = (index for index in range(self.shape.layers) if self._is_hashed(index))
        unused += [rf"\.{index}\.mlp\.gate\.e_score_correction_bias" for index in hashed]
        return Naming(aliases=_ALIASES, ignored=tuple(unused), integers=r"\.tid2eid$")

    @property
    def streams(self) -> int:
        return read_count(self.config, "hc_mult")

    def embed(self) -> Value:
        return self.trace.emit(MixStreams(super().embed(), self.shape.hidden, self.streams))

    def final_norm(self, x: Value) -> Value:
        (reads,) = self._stream_weights(x, "model.hc_head.hc_", (self.streams,))
        return super().final_norm(self._mix(x, reads))

    def layer(self, x: Value, index: int) -> Value:
        """x holds all streams: [tokens, streams * hidden]."""
        trace, name = self.trace, f"model.layers.{index}"
        widths = (self.streams, self.streams, self.streams**2)
        reads, writes, mixes = self._stream_weights(x, f"{name}.attn_hc.", widths)
        normed = self.norm(self._mix(x, reads), f"{name}.input_layernorm")
        attended = self._attend(normed, f"{name}.self_attn", self._compressions[index])
        x, writes, mixes, attended = self.keep_output_rows(index, x, writes, mixes, attended)
        output = self._project_output(attended, f"{name}.self_attn")
        x = trace.add(self._mix(x, mixes), self._mix(output, writes))

        reads, writes, mixes = self._stream_weights(x, f"{name}.ffn_hc.", widths)
        normed = self.norm(self._mix(x, reads), f"{name}.post_attention_layernorm")
        output = self.mlp(normed, f"{name}.mlp", index)
        return trace.add(self._mix(x, mixes), self._mix(output, writes))

    def _stream_weights(self, x: Value, prefix: str, widths: tuple[int, ...]) -> list[Value]:
        trace, config = self.trace, self.config
        weight = trace.weight({f"{prefix}fn": sum(widths)}, x.width, "exact")
        weights = StreamWeights(
            logits=trace.linear(trace.norm(x, x.width, self.norms.epsilon), weight),
            streams=self.streams,
            scales=self.vector(f"{prefix}scale", len(widths)),
            bias=self.vector(f"{prefix}base", sum(widths)),
            epsilon=config.number("hc_eps", 1e-6),
            iterations=read_count(config, "hc_sinkhorn_iters", 20),
        )
        return trace.emit(weights).split(*widths)

    def _mix(self, x: Value, weights: Value) -> Value:
        size = self.shape.hidden
        return self.trace.emit(MixStreams(x, size, weights.width * size // x.width, weights))

    def _attend(self, x: Value, name: str, compression: _Compression) -> Value:
        """From [tokens, hidden] to [tokens, heads * head size]."""
        trace, config, size = self.trace, self.config, self.shape.head_size
        stride, is_sliding = compression.stride, not compression.stride
        widths = {"q_a_proj": config.size("q_lora_rank"), "kv_proj": size}
        latent, keys = self.projections(x, name, widths, has_bias=False)
        latent = self.norm(latent, f"{name}.q_a_norm")
        keys = self._rotate(self.norm(keys, f"{name}.kv_norm"), size, is_sliding)
        queries = self.linear(latent, f"{name}.q_b_proj", self.shape.heads * size)
        queries = self._rotate(trace.norm(queries, size, self.norms.epsilon), size, is_sliding)
        near = BlockAttention(
            queries,
            keys,
            size**-0.5,
            window=config.size("sliding_window", 128),
            sink_logits=self.vector(f"{name}.sinks", self.shape.heads),
            is_continued=not is_sliding,
        )
        attended = trace.emit(near)
        if stride:
            name = f"{name}.compressor"
            blocks, places = self._compress(x, name, size, compression), None
            if compression.is_sparse:
                places = self._choose_blocks(x, latent, f"{name}.indexer", compression)
            attended = trace.emit(
                BlockAttention(queries, blocks, near.scale, stride, places=places, earlier=attended)
            )
        # The values are the rotated keys, so turning back leaves only their relative positions.
        return self._rotate(attended, size, is_sliding, direction=-1)

    def _compress(self, x: Value, name: str, size: int, compression: _Compression) -> Value:
        """Each block's key, in the row of its last token and at the position of its first."""
        stride, overlaps = compression
        width = size * (1 + overlaps)
        values, gates = self.projections(x, name, {"kv_proj": width, "gate_proj": width}, False)
        bias = self.trace.weight({f"{name}.position_bias": stride}, width, "exact")
        pooled = self.trace.emit(Compress(values, stride, gates, bias, overlaps))
        return self._rotate(self.norm(pooled, f"{name}.kv_norm"), size, False, offset=1 - stride)

    def _choose_blocks(
        self, x: Value, latent: Value, name: str, compression: _Compression
    ) -> Value:
        config = self.config
        heads, size = config.size("index_n_heads", 64), config.size("index_head_dim", 128)
        queries = self._rotate(self.linear(latent, f"{name}.q_b_proj", heads * size), size, False)
        keys = self._compress(x, name, size, compression)
        weights = self.linear(x, f"{name}.scorer.weights_proj", heads, role="exact")
        top_k = config.size("index_topk", 512)
        return self.trace.emit(Indexer(queries, keys, weights, top_k, compression.stride))

    def _project_output(self, x: Value, name: str) -> Value:
        """Each group of heads is narrowed alone, and then all are projected together."""
        groups, rank = self.config.size("o_groups", 8), self.config.size("o_lora_rank", 1024)
        weight = self.trace.weight({f"{name}.o_a_proj.weight": groups * rank}, x.width // groups)
        narrowed = self.trace.emit(GroupedLinear(x, weight, groups))
        return self.linear(narrowed, f"{name}.o_b_proj", self.shape.hidden)

    def _rotate(
        self, x: Value, head_size: int, is_sliding: bool, direction: int = 1, offset: int = 0
    ) -> Value:
        """RoPE on the last values of each head."""
        rope = self.rope(is_sliding)
        wanted = Rotation(tuple((direction * rope.frequencies).tolist()), rope.scale, offset=offset)
        if wanted not in self._angles:
            self._angles[wanted] = self.trace.emit(wanted)
        angles = self._angles[wanted]
        return self.trace.emit(RopeOp(x, angles, head_size, True, offset=head_size - angles.width))

    @cached_property
    def _angles(self) -> dict[Rotation, Value]:
        return {}

    def rope(self, is_sliding: bool) -> Rope:
        """Layers with compressed blocks have a base of their own, and they alone are scaled."""
        config, size = self.config, self.shape.head_size
        theta = config.number("rope_theta", 10_000)
        compressed_theta = config.number("compress_rope_theta", 160_000)
        stored = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
        stored.ignore(*stored.values)  # They are checked in the config that is made of them.
        if "main" in stored or "compress" in stored:
            settings = stored.values.get("main" if is_sliding else "compress")
        elif is_sliding:
            settings = {"rope_theta": theta}
        else:
            is_yarn = "yarn" in (stored.values.get("rope_type"), stored.values.get("type"))
            settings = {"attention_factor": 1.0} if is_yarn else {}
            settings |= {**stored.values, "rope_theta": compressed_theta}
        share = config.number("partial_rotary_factor", config.size("qk_rope_head_dim", 64) / size)
        own = Config({"rope_parameters": settings, "partial_rotary_factor": share}, config.where)
        rope = read_rope(own, size, self.window)
        check_unread_keys(own)
        return rope

    @cached_property
    def _compressions(self) -> list[_Compression]:
        """Of each layer. transformers lists kinds of layer, and DeepSeek their strides."""
        config, layers = self.config, self.shape.layers
        if "layer_types" not in config:
            strides = config.whole_numbers("compress_ratios", layers)
            return [_Compression(stride, is_sparse=stride == 4) for stride in strides]
        kinds = config.choices("layer_types", (_SLIDING, _SPARSE, _DENSE))
        if len(kinds) < layers:
            raise config.error(f"layer_types must have an entry for each of {layers} layers")
        rates = config.section("compress_rates")
        by_kind = {_SLIDING: 0, _SPARSE: rates.size(_SPARSE, 4), _DENSE: rates.size(_DENSE, 128)}
        return [_Compression(by_kind[kind], is_sparse=kind == _SPARSE) for kind in kinds]

    def _is_hashed(self, index: int) -> bool:
        """Whether a table gives each token's experts, so that the router only weighs them."""
        config = self.config
        if "mlp_layer_types" not in config:
            hashed = config.values.get("num_hash_layers") != 0
            return hashed and index < config.size("num_hash_layers", 3)
        kinds = config.choices("mlp_layer_types", ("hash_moe", "moe"))
        return kinds[index : index + 1] == ["hash_moe"]

    def mlp(self, x: Value, name: str, index: int) -> Value:
        trace, config = self.trace, self.config
        logits, top_k = router_logits(self, x, name), read_top_k(self)
        chosen = bias = None
        if self._is_hashed(index):
            table = trace.weight({f"{name}.gate.tid2eid": self.vocabulary_size}, top_k, "exact")
            chosen = trace.embed(table)
            chosen = chosen if x.rows == "tokens" else trace.output_rows(chosen)
        else:
            bias = self.vector(f"{name}.gate.e_score_correction_bias", logits.width)
        router = Router(
            logits,
            top_k,
            scoring=_SCORINGS[config.choice("scoring_func", tuple(_SCORINGS), "sqrtsoftplus")],
            normalizes=config.flag("norm_topk_prob", True),
            scale=config.number("routed_scaling_factor", 1.5),
            bias=bias,
            chosen=chosen,
        )
        limit = config.number("swiglu_limit", 10)
        routed = routed_experts(self, x, name, router, ExpertOptions(limit=limit))

        name = f"{name}.shared_experts"
        width = config.size("moe_intermediate_size") * config.size("n_shared_experts", 1)
        both = self.fused_linear(x, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, False)
        hidden = trace.emit(Gate(both, self.activation, limit=limit))
        return trace.add(routed, self.linear(hidden, f"{name}.down_proj", x.width))


def _config_from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    limits = [*header.per_layer("swiglu_clamp_exp"), *header.per_layer("swiglu_clamp_shexp")]
    limits = [limit for limit in limits if limit is not None] or [None]
    scoring = header.metadata.get("expert_gating_func")
    return {
        # Limits that differ stay a list, which the family refuses.
        "swiglu_limit": limits[0] if limits.count(limits[0]) == len(limits) else limits,
        "compress_ratios": header.per_layer("attention.compress_ratios"),
        "scoring_func": _GGUF_SCORINGS.get(scoring) if scoring in (2, 4) else scoring,
    }


def _gguf_tensors() -> dict[str, str]:
    tensors = {
        "self_attn.sinks": "attn_sinks.weight",
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_norm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_proj": "attn_kv",
        "self_attn.kv_norm": "attn_kv_a_norm",
        "self_attn.o_a_proj": "attn_output_a",
        "self_attn.o_b_proj": "attn_output_b",
        "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
        "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
        "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    }
    for layer in ("gate", "up", "down"):
        tensors[f"mlp.shared_experts.{layer}_proj"] = f"ffn_{layer}_shexp"
    for own, stored in (("compressor", "attn"), ("compressor.indexer", "indexer")):
        parts = {"kv_proj": "kv", "gate_proj": "gate", "kv_norm": "norm"}
        for part, ending in (parts | {"position_bias": "ape.weight"}).items():
            tensors[f"self_attn.{own}.{part}"] = f"{stored}_compressor_{ending}"
    connections = {"attn_hc.": "hc_attn", "ffn_hc.": "hc_ffn", "model.hc_head.hc_": "output_hc"}
    for own, stored in connections.items():
        tensors |= {own + part: f"{stored}_{part}.weight" for part in ("fn", "base", "scale")}
    return tensors


FAMILY = Family(
    DeepseekV4,
    model_types=("deepseek_v4",),
    gguf=GgufLayout(
        "deepseek4",
        keys={
            "q_lora_rank": "attention.q_lora_rank",
            "o_groups": "attention.output_group_count",
            "o_lora_rank": "attention.output_lora_rank",
            "compress_rope_theta": "attention.compress_rope_freq_base",
            "index_n_heads": "attention.indexer.head_count",
            "index_head_dim": "attention.indexer.key_length",
            "index_topk": "attention.indexer.top_k",
            "hc_mult": "hyper_connection.count",
            "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
            "hc_eps": "hyper_connection.epsilon",
            "num_hash_layers": "hash_layer_count",
            "n_shared_experts": "expert_shared_count",
            "norm_topk_prob": "expert_weights_norm",
            "routed_scaling_factor": "expert_weights_scale",
        },
        config=_config_from_gguf,
        tensors=_gguf_tensors(),
        accepted_keys=("embedding_length_out",),
    ),
)
