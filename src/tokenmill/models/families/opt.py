"""OPT. Its 350M model normalizes after each block, and has a narrower embedding."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions

_NAMING = Naming(
    renames={
        "model.norm": "model.final_layer_norm",
        "input_layernorm": "self_attn_layer_norm",
        "post_attention_layernorm": "final_layer_norm",
        "o_proj": "out_proj",
        "mlp.up_proj": "fc1",
        "mlp.down_proj": "fc2",
    },
    aliases={r"^(model\.)?decoder\.": "model."},
)


class _Opt(Decoder):
    @property
    def _embedding_width(self) -> int:
        return self.config.size("word_embed_proj_dim", self.shape.hidden)

    @property
    def _norms_first(self) -> bool:
        return self.config.flag("do_layer_norm_before", True)

    def embed(self) -> Value:
        x = self.embed_tokens(self._embedding_width)
        if x.width != self.shape.hidden:
            x = self.linear(x, "model.project_in", self.shape.hidden)
        return self.add_positions(x)

    def layer(self, x: Value, index: int) -> Value:
        if self._norms_first:
            return super().layer(x, index)
        trace, name = self.trace, f"model.layers.{index}"
        mixed, output_layer = self.mix(x, name, index)
        x, mixed = self.narrow(index, x, mixed)
        x = trace.add(x, self.linear(mixed, output_layer, x.width, self.options.output_bias))
        x = self.norm(x, f"{name}.input_layernorm")
        return self.norm(
            trace.add(x, self.mlp(x, f"{name}.mlp", index)), f"{name}.post_attention_layernorm"
        )

    def finish(self, x: Value) -> Value:
        if self._norms_first and not self.config.flag("_remove_final_layer_norm", False):
            x = super().finish(x)
        width = self._embedding_width
        return x if x.width == width else self.linear(x, "model.project_out", width)


def plan(config: Config) -> ModelPlan:
    config = config.with_aliases(intermediate_size="ffn_dim", hidden_act="activation_function")
    config = config.with_defaults(hidden_act="relu", rms_norm_eps=1e-5, tie_word_embeddings=True)
    has_bias = config.flag("enable_bias", True)
    options = DecoderOptions(
        layer_norm=True,
        qkv_bias=has_bias,
        output_bias=has_bias,
        mlp_bias=has_bias,
        gated=False,
        positions="learned",
        position_offset=2,
        naming=_NAMING,
    )
    return _Opt(config, options).plan()
