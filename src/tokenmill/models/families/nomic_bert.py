"""Nomic BERT (arXiv:2402.01613): BERT with RoPE and SwiGLU, and without biases."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.families.bert import GGUF_TENSORS, Bert, embeddings_from_gguf
from tokenmill.models.family import Family
from tokenmill.models.layers import read_activation
from tokenmill.models.rope import read_rope

# The checkpoints' own code has these options, which no published text model of this type sets.
_FIXED = {
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    **dict.fromkeys(("rotary_emb_interleaved", "scale_attn_by_inverse_layer_idx"), False),
    "rotary_emb_scale_base": None,
    "scale_attn_weights": True,
    "moe_every_n_layers": 0,
}
_GATES = {"swiglu": "silu", "geglu": "gelu"}


class NomicBert(Bert):
    names: ClassVar[Mapping[str, str]] = {
        "embeddings.LayerNorm": "emb_ln",
        "layers": "encoder.layers",
        "self_attn.o_proj": "attn.out_proj",
        "attention_norm": "norm1",
        "up_proj": "fc11",
        "gate_proj": "fc12",
        "down_proj": "fc2",
        "mlp_norm": "norm2",
    }

    def __init__(self, config: Config) -> None:
        for key, value in _FIXED.items():
            config.refuse(key, unless=value)
        # n_positions is the length that dynamic scaling reaches. That starts past the trained one.
        config.ignore("rotary_scaling_factor")
        config = config.with_aliases(
            hidden_size="n_embd",
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            intermediate_size="n_inner",
            max_position_embeddings="max_trained_positions",
            layer_norm_eps="layer_norm_epsilon",
            rope_theta="rotary_emb_base",
            partial_rotary_factor="rotary_emb_fraction",
        )
        gate = _GATES[config.choice("activation_function", tuple(_GATES), "swiglu")]
        defaults = {"hidden_act": gate, "max_position_embeddings": 2048, "rope_theta": 1000}
        super().__init__(config.with_defaults(**defaults))
        self._rope = read_rope(self.config, self.style.head_size, self.window)
        self.window = self._rope.context_window

    def naming(self) -> Naming:
        layers = (f"self_attn.{letter}_proj" for letter in "qkv")
        widths = dict.fromkeys(layers, self.heads * self.style.head_size)
        return replace(super().naming(), fusions=fused("attn.Wqkv", widths))

    def add_positions(self, x: Value) -> Value:
        return x

    @cached_property
    def _rotation(self) -> Value:
        return self.trace.rotation(self._rope.frequencies.tolist(), self._rope.scale)

    def token_mixer(self, x: Value, name: str) -> Value:
        return self.attention(x, name, self.style, False, self._rotation)

    def mlp(self, x: Value, name: str) -> Value:
        function = read_activation(self.config, "hidden_act", "silu")
        return self.gated_mlp(x, name, self.config.size("intermediate_size"), function, False)


FAMILY = Family(
    NomicBert,
    model_types=("nomic_bert",),
    gguf=GgufLayout(
        "nomic-bert", config=embeddings_from_gguf, tensors=GGUF_TENSORS, is_encoder=True
    ),
)
