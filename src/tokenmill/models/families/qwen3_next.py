"""Qwen3-Next: Gated DeltaNet layers (arXiv:2412.06464), with gated attention in every fourth."""

from tokenmill.ir.naming import Fusions, Naming, fused
from tokenmill.ir.ops import Activation, Value
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.delta_net_gguf import GGUF
from tokenmill.models.families.qwen3_moe import Qwen3Moe
from tokenmill.models.family import Family
from tokenmill.models.mamba2 import convolution, discretize

_L2_EPSILON = 1e-6
# From the names within the layer after the last, as DeepSeek has them, to those within `mtp`.
_MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
    "": "layers.0.",
}


class Qwen3Next(Qwen3Moe):
    runs_mtp = True

    def read_config(self, config: Config) -> Config:
        config = config.text_part().with_values(use_sliding_window=False)
        config.refuse("attn_output_gate", unless=True)
        config = config.with_defaults(partial_rotary_factor=0.25, norm_topk_prob=True, head_dim=256)
        return super().read_config(config)

    def naming(self) -> Naming:
        # Each head's queries and its output gate are stored side by side.
        halves = dict.fromkeys(("q_proj", "query_gate"), self.shape.qkv["q_proj"])
        mtp_layer = f"model.layers.{self.shape.layers}."
        return Naming(
            renames={mtp_layer + own: f"mtp.{stored}" for own, stored in _MTP_NAMES.items()},
            fusions=fused("q_proj", halves, self.shape.heads) | self.delta_fusions(),
            aliases={r"^model\.language_model\.": "model.", r"^model\.mtp\.": "mtp."},
            ignored=(r"^(model\.)?(mtp|visual)\.",),
            adds_one=r"(layernorm|(model|shared_head)\.norm|[qk]_norm|\.[eh]norm)\.weight",
        )

    @property
    def delta_widths(self) -> dict[str, int]:
        """The output widths of DeltaNet's query, key, value and gate projections."""
        config = self.config
        keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
        values = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
        return {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values, "in_proj_z": values}

    @property
    def output_gate(self) -> Activation:
        """The function of the gate on DeltaNet's output."""
        kind = self.config.choice("output_gate_type", ("silu", "swish", "sigmoid"), "silu")
        return "sigmoid" if kind == "sigmoid" else "silu"

    def delta_fusions(self) -> Fusions:
        """DeltaNet's projections are stored in two tensors, grouped by key head."""
        groups = self.config.size("linear_num_key_heads")
        heads = self.config.size("linear_num_value_heads")
        gates = fused("in_proj_ba", {"in_proj_b": heads, "in_proj_a": heads}, groups)
        return fused("in_proj_qkvz", self.delta_widths, groups) | gates

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        if not self._has_attention(index):
            return self._delta_net(x, f"{name}.linear_attn"), f"{name}.linear_attn.out_proj"
        name, widths = f"{name}.self_attn", self.shape.qkv
        widths |= {"query_gate": widths["q_proj"]}
        *projected, gate = self.projections(x, name, widths, self.options.qkv_bias)
        attended = self.attention(projected, name, index)
        return self.trace.multiply(attended, self.trace.activate(gate, "sigmoid")), f"{name}.o_proj"

    def mlp(self, x: Value, name: str, index: int) -> Value:
        if self.config.values.get("num_experts"):
            return super().mlp(x, name, index)
        return Decoder.mlp(self, x, name, index)

    def _has_attention(self, index: int) -> bool:
        if index == self.shape.layers:  # The MTP head's layer.
            return True
        if "layer_types" not in self.config:
            return (index + 1) % self.config.size("full_attention_interval", 4) == 0
        kinds = self.config.choices("layer_types", ("full_attention", "linear_attention"))
        return kinds[index % len(kinds)] == "full_attention"

    def _delta_net(self, x: Value, name: str) -> Value:
        """From [tokens, hidden] to [tokens, value heads * value size]."""
        trace, config, widths = self.trace, self.config, self.delta_widths
        key_size, value_size = (
            config.size("linear_key_head_dim"),
            config.size("linear_value_head_dim"),
        )
        heads, taps = config.size("linear_num_value_heads"), config.size("linear_conv_kernel_dim")
        if heads % config.size("linear_num_key_heads") or taps < 2:
            raise config.error("the sizes of the linear attention do not fit each other")
        *qkv_widths, gate_width = widths.values()
        named = {f"{name}.{layer}": width for layer, width in widths.items()}
        qkv, gate = self.fused_linear(x, named, False).split(sum(qkv_widths), gate_width)
        convolved = convolution(self, qkv, f"{name}.conv1d", taps)
        queries, keys, values = trace.activate(convolved, self.activation).split(*qkv_widths)

        def l2_norm(x: Value, factor: float) -> Value:
            unit_rms = trace.norm(x, key_size, _L2_EPSILON / key_size)
            return trace.scale(unit_rms, factor * key_size**-0.5)

        gate_widths = {"in_proj_b": heads, "in_proj_a": heads}
        beta, step = self.projections(x, name, gate_widths, False, "exact")
        _, decay = discretize(self, step, name)
        queries, keys = l2_norm(queries, key_size**-0.5), l2_norm(keys, 1)
        strength = trace.activate(beta, "sigmoid")
        output = trace.emit(
            Recurrence(queries, keys, values, decay, key_size, value_size, strength=strength)
        )
        normed = self.norm(output, f"{name}.norm", value_size)
        return trace.multiply(normed, trace.activate(gate, self.output_gate))


FAMILY = Family(Qwen3Next, model_types=("qwen3_next",), gguf=GGUF)
