"""Nemotron-H (arXiv:2504.03624) and Nemotron 3. Each layer is one block: Mamba-2, attention
without positions, an MLP or experts. No MLP has a gate."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.router import Router
from tokenmill.models import mamba2
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family
from tokenmill.models.layers import read_activation
from tokenmill.models.moe import ExpertOptions, read_top_k, routed_experts, router_logits

_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_NEWER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}
# The published configs have these, and neither NVIDIA's code nor transformers reads them.
_WITHOUT_EFFECT = (
    *("norm_eps", "rms_norm_eps", "rescale_prenorm_residual", "residual_in_fp32"),
    *("sliding_window", "attention_bias", "mamba_proj_bias"),
)


class NemotronH(Decoder):
    def read_config(self, config: Config) -> Config:
        config.ignore(*_WITHOUT_EFFECT)
        mamba2.refuse_step_limit(config)
        mamba2.refuse_step_limit(config, "mamba_dt_limit")
        kinds = _read_layer_types(config)
        config = config.with_aliases(
            head_dim="attention_head_dim",
            num_experts="n_routed_experts",
            mamba_n_heads="mamba_num_heads",
            mamba_n_groups="n_groups",
            mamba_d_state="ssm_state_size",
            mamba_d_conv="conv_kernel",
            mamba_conv_bias="use_conv_bias",
        )
        config = config.with_defaults(
            mamba_n_heads=128, mamba_n_groups=8, mamba_d_state=128, mamba_d_conv=4
        )
        inner = config.size("mamba_n_heads") * config.size("mamba_head_dim", 64)
        config = config.with_defaults(mamba_d_ssm=inner, max_position_embeddings=4096)
        return config.with_values(
            layer_types=kinds,
            num_hidden_layers=len(kinds),
            rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
            hidden_act=config.values.get("mlp_hidden_act", "relu2"),
            mamba_proj_bias=config.flag("use_bias", False),
        )

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(
            mlp_bias=config.flag("mlp_bias", False), gated_mlp=False, rope_layers=(False,)
        )

    def naming(self) -> Naming:
        return Naming(
            renames={
                **dict.fromkeys((".mamba.", ".self_attn.", ".mlp."), ".mixer."),
                "embed_tokens": "embeddings",
                "input_layernorm": "norm",
                "model.norm": "model.norm_f",
                "shared_expert.": "shared_experts.",
            },
            aliases={r"^backbone\.": "model."},
            ignored=(r"^mtp\.",),
        )

    @cached_property
    def _kinds(self) -> list[str]:
        return self.layer_types(tuple(_LETTERS.values()))

    def layer(self, x: Value, index: int) -> Value:
        name, kind = f"model.layers.{index}", self._kinds[index]
        normed = self.norm(x, f"{name}.input_layernorm")
        if kind in ("mlp", "moe"):
            x, normed = self.keep_output_rows(index, x, normed)
            return self.trace.add(x, self.mlp(normed, f"{name}.mlp", index))
        mixed, output_layer = self.token_mixer(normed, name, index)
        x, mixed = self.keep_output_rows(index, x, mixed)
        has_bias = kind == "mamba" and self.config.flag("mamba_proj_bias", False)
        return self.trace.add(x, self.linear(mixed, output_layer, x.width, has_bias))

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        if self._kinds[index] == "attention":
            return super().token_mixer(x, name, index)
        function = read_activation(self.config, "mamba_hidden_act", "silu")
        return mamba2.mamba2(self, x, f"{name}.mamba", function), f"{name}.mamba.out_proj"

    def mlp(self, x: Value, name: str, index: int) -> Value:
        if self._kinds[index] == "mlp":
            return super().mlp(x, name, index)
        config, has_bias = self.config, self.options.mlp_bias
        router, options = self._router(x, name), ExpertOptions(gated=False)
        if config.values.get("moe_latent_size"):  # The experts work on a narrower projection.
            size = config.size("moe_latent_size")
            latent = self.linear(x, f"{name}.fc1_latent_proj", size, has_bias)
            latent = routed_experts(self, latent, name, router, options)
            routed = self.linear(latent, f"{name}.fc2_latent_proj", x.width, has_bias)
        else:
            routed = routed_experts(self, x, name, router, options)
        width = config.size("moe_shared_expert_intermediate_size")
        shared = self.plain_mlp(x, f"{name}.shared_expert", width, self.activation, has_bias)
        return self.trace.add(routed, shared)

    def _router(self, x: Value, name: str) -> Router:
        config, logits = self.config, router_logits(self, x, name)
        return Router(
            logits,
            read_top_k(self),
            scoring="sigmoid",
            normalizes=config.flag("norm_topk_prob", True),
            scale=config.number("routed_scaling_factor", 1),
            bias=self.vector(f"{name}.gate.e_score_correction_bias", logits.width),
            groups=config.size("n_group", 1),
            top_groups=config.size("topk_group", 1),
        )


def _read_layer_types(config: Config) -> list[str]:
    """The first configs spell the layers as letters, and newer ones list them."""
    if "layers_block_type" in config or "hybrid_override_pattern" not in config:
        kinds = config.choices("layers_block_type", (*_LETTERS.values(), *_NEWER_NAMES))
        return [_NEWER_NAMES.get(kind, kind) for kind in kinds]
    pattern = config.text("hybrid_override_pattern")
    if not pattern or set(pattern) - _LETTERS.keys():
        raise config.error(f"hybrid_override_pattern must be made of {', '.join(_LETTERS)}")
    return [_LETTERS[letter] for letter in pattern]


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    marks = {"mamba": "ssm_a", "attention": "attn_output.weight", "moe": "ffn_gate_inp.weight"}
    kinds = ["mlp"] * config["num_hidden_layers"]
    for kind, tensor in marks.items():
        has_it = header.layers_with(tensor)
        kinds = [kind if found else other for found, other in zip(has_it, kinds, strict=True)]
    biases = mamba2.biases_from_gguf(header)
    return biases | {
        "layers_block_type": kinds,
        "layer_norm_epsilon": config.get("rms_norm_eps"),
        "use_bias": biases["mamba_proj_bias"],
        "partial_rotary_factor": 1,  # The converter states a RoPE that no layer has.
    }


GGUF = GgufLayout(
    "nemotron_h",
    keys=mamba2.GGUF_KEYS,
    config=_from_gguf,
    tensors=mamba2.GGUF_TENSORS,
    sources=mamba2.gguf_sources,
)
FAMILY = Family(NemotronH, model_types=("nemotron_h",), gguf=GGUF)
