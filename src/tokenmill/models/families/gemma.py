"""Gemma 1, 2 and 3. Of a Gemma 3 checkpoint with a vision tower, only the text model is run."""

from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, sliding_layers

_ADDS_ONE = r"norm\.weight"
_LATER_NAMING = Naming(
    renames={
        "attention_output_norm": "post_attention_layernorm",
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
    aliases={
        r"^(language_model\.model|model\.language_model)\.": "model.",
        r"^language_model\.": "",
    },
    ignored=(r"^(model\.)?(vision_tower|multi_modal_projector)\.",),
    adds_one=_ADDS_ONE,
)


def _common(config: Config) -> tuple[Config, DecoderOptions]:
    # The first configs say "gelu", but every Gemma was trained with its approximation.
    config = config.with_values(hidden_act="gelu_pytorch_tanh")
    config = config.with_defaults(
        head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192
    )
    has_bias = config.flag("attention_bias", False)
    scale = config.size("hidden_size") ** 0.5
    naming = Naming(adds_one=_ADDS_ONE)
    return config, DecoderOptions(
        qkv_bias=has_bias, output_bias=has_bias, embedding_scale=scale, naming=naming
    )


def _later(config: Config, slides: tuple[bool, ...]) -> tuple[Config, DecoderOptions]:
    config, options = _common(config.with_defaults(sliding_window=4096))
    return config, replace(
        options,
        norms_outputs=True,
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        attention_softcap=config.optional_number("attn_logit_softcapping"),
        logit_softcap=config.optional_number("final_logit_softcapping"),
        slides=sliding_layers(config, slides),
        naming=_LATER_NAMING,
    )


def plan_first(config: Config) -> ModelPlan:
    return Decoder(*_common(config)).plan()


def plan_second(config: Config) -> ModelPlan:
    return Decoder(*_later(config, (True, False))).plan()


def plan_third(config: Config) -> ModelPlan:
    config = config.text_part().with_defaults(
        vocab_size=262208,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=131072,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
    )
    config.refuse("use_bidirectional_attention", unless=False)
    period = min(config.size("sliding_window_pattern", 6), config.size("num_hidden_layers") + 1)
    config, options = _later(config, (True,) * (period - 1) + (False,))
    return Decoder(config, replace(options, norms_heads=True)).plan()
