"""OPT (arXiv:2205.01068). Its 350M model normalizes after each block and has a narrow embedding."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

_NAMES = {
    "model.norm": "model.final_layer_norm",
    "input_layernorm": "self_attn_layer_norm",
    "post_attention_layernorm": "final_layer_norm",
    "o_proj": "out_proj",
    "mlp.up_proj": "fc1",
    "mlp.down_proj": "fc2",
}


class Opt(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_aliases(
            intermediate_size="ffn_dim", hidden_act="activation_function"
        ).with_defaults(hidden_act="relu", rms_norm_eps=1e-5, tie_word_embeddings=True)

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("enable_bias", True)
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=has_bias,
            output_bias=has_bias,
            mlp_bias=has_bias,
            gated_mlp=False,
            positions="learned",
            position_offset=2,
            pre_norms=config.flag("do_layer_norm_before", True),
        )

    def naming(self) -> Naming:
        return Naming(_NAMES, aliases={r"^(model\.)?decoder\.": "model."})

    @property
    def _embedding_width(self) -> int:
        return self.config.size("word_embed_proj_dim", self.shape.hidden)

    def embed(self) -> Value:
        x = self.embed_tokens(self._embedding_width)
        if x.width != self.shape.hidden:
            x = self.linear(x, "model.project_in", self.shape.hidden)
        return self.add_positions(x)

    def layer(self, x: Value, index: int) -> Value:
        if self.options.pre_norms:
            return super().layer(x, index)
        trace, name = self.trace, f"model.layers.{index}"
        mixed, output_layer = self.token_mixer(x, name, index)
        x, mixed = self.keep_output_rows(index, x, mixed)
        x = trace.add(x, self.linear(mixed, output_layer, x.width, self.options.output_bias))
        x = self.norm(x, f"{name}.input_layernorm")
        x = trace.add(x, self.mlp(x, f"{name}.mlp", index))
        return self.norm(x, f"{name}.post_attention_layernorm")

    def final_norm(self, x: Value) -> Value:
        if self.options.pre_norms and not self.config.flag("_remove_final_layer_norm", False):
            x = super().final_norm(x)
        width = self._embedding_width
        return x if x.width == width else self.linear(x, "model.project_out", width)


FAMILY = Family(Opt, model_types=("opt",))
