"""Qwen3-Next and Qwen3.5: gated delta layers, with gated attention in between."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape
from tokenmill.models.experts import ExpertDecoder

_L2_EPSILON = 1e-6


def _delta_widths(config: Config) -> dict[str, int]:
    keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    values = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
    return {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values, "in_proj_z": values}


class _Hybrid(Decoder):
    def mix(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        config = self.config
        if "layer_types" in config:
            kinds = config.choices("layer_types", ("full_attention", "linear_attention"))
            attends = kinds[index % len(kinds)] == "full_attention"
        else:
            attends = (index + 1) % config.size("full_attention_interval", 4) == 0
        if not attends:
            return self._delta(x, f"{name}.linear_attn"), f"{name}.linear_attn.out_proj"
        name, widths = f"{name}.self_attn", self.shape.qkv
        widths |= {"query_gate": widths["q_proj"]}
        *projected, gate = self.project_apart(x, name, widths, self.options.qkv_bias)
        attended = self.attend(projected, name, index)
        return self.trace.multiply(attended, self.trace.activate(gate, "sigmoid")), f"{name}.o_proj"

    def _delta(self, x: Value, name: str) -> Value:
        trace, config, widths = self.trace, self.config, _delta_widths(self.config)
        sizes = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
        heads, taps = config.size("linear_num_value_heads"), config.size("linear_conv_kernel_dim")
        if heads % config.size("linear_num_key_heads") or taps < 2:
            raise config.error("the sizes of the linear attention do not fit each other")
        *own, gate_width = widths.values()
        projected = self.project(
            x, {f"{name}.{layer}": width for layer, width in widths.items()}, False
        )
        inputs, gate = projected.split(sum(own), gate_width)
        convolved = trace.convolve(
            inputs, self.vector(f"{name}.conv1d.weight", inputs.width * taps)
        )
        queries, keys, values = trace.activate(convolved, self.activation).split(*own)

        def unit_length(heads: Value, factor: float) -> Value:
            return trace.scale(
                trace.norm(heads, sizes[0], _L2_EPSILON / sizes[0]), factor * sizes[0] ** -0.5
            )

        small = {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}
        strength, pace = self.project(x, small, False, "exact").split(heads, heads)
        pace = trace.add(pace, trace.constant(self.vector(f"{name}.dt_bias", heads)))
        rate = trace.activate(trace.constant(self.vector(f"{name}.A_log", heads)), "exp")
        decay = trace.activate(
            trace.multiply(trace.activate(pace, "softplus"), rate), "exp", before=-1
        )
        read = trace.recurrence(
            (unit_length(queries, sizes[0] ** -0.5), unit_length(keys, 1), values),
            sizes,
            decay,
            trace.activate(strength, "sigmoid"),
        )
        return trace.multiply(
            self.norm(read, f"{name}.norm", sizes[1]), trace.activate(gate, "silu")
        )


class _HybridWithExperts(_Hybrid, ExpertDecoder):
    pass


def plan(config: Config) -> ModelPlan:
    """Of a Qwen3.5 checkpoint, only the text model is run."""
    family = str(config.values["model_type"])
    config = config.text_part().with_defaults(
        partial_rotary_factor=0.25, norm_topk_prob=True, head_dim=256
    )
    shape, widths = Shape.of(config), _delta_widths(config)
    fusions = fused(
        "q_proj", dict.fromkeys(("q_proj", "query_gate"), shape.qkv["q_proj"]), shape.heads
    )
    if family == "qwen3_next":
        groups, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
        fusions |= fused("in_proj_qkvz", widths, groups)
        fusions |= fused("in_proj_ba", {"in_proj_b": heads, "in_proj_a": heads}, groups)
    else:
        del widths["in_proj_z"]
        fusions |= fused("in_proj_qkv", widths)
    naming = Naming(
        fusions=fusions,
        aliases={r"^model\.language_model\.": "model."},
        ignored=(r"^(model\.)?(mtp|visual)\.",),
        adds_one=r"(layernorm|model\.norm|[qk]_norm)\.weight",
    )
    has_bias = config.flag("attention_bias", False)
    options = DecoderOptions(
        qkv_bias=has_bias, output_bias=has_bias, norms_heads=True, naming=naming
    )
    has_experts = bool(config.values.get("num_experts"))
    return (_HybridWithExperts if has_experts else _Hybrid)(config, options).plan()
