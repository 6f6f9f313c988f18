"""The vision transformer (arXiv:2010.11929) that all families share, and how it joins a text model.

A tower's weights have CLIP's names under "vision.", and those after it lie under "projector.".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Activation, Program, Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import family_of
from tokenmill.models.layers import Layers, NormStyle, head_size_of, read_activation, read_count
from tokenmill.models.rope import Frequencies

_ALIASES = {
    r"^(vision\..*)\.out_proj\.": r"\1.o_proj.",
    r"^(vision\..*)\.fc1\.": r"\1.up_proj.",
    r"^(vision\..*)\.fc2\.": r"\1.down_proj.",
}


def plan_text_model(config: Config) -> ModelPlan:
    """Traces the decoder that LLaVA or Idefics3 holds under `text_config`."""
    model = family_of(config).model(config)
    # An image's rows enter at the embedding, and must not be scaled as Gemma's tokens are.
    if not isinstance(model, Decoder) or model.options.embedding_scale != 1:
        raise config.error(f"model_type {config.text('model_type')!r} is not supported with images")
    return replace(model.plan(), chat_needs_bos=True)


def sees_images(config: Config) -> bool:
    """Whether to trace a tower for this config, which is the outer one."""
    overrides = config.overrides
    is_wanted = overrides.image_refusal is None and overrides.pooling is None
    return is_wanted and "vision_config" in config


def without_tower(text: ModelPlan, config: Config, aliases: Mapping[str, str]) -> ModelPlan:
    """The plan where `sees_images` is false. It passes over the tensors of any tower."""
    naming = text.naming.extended(aliases, (r"^(vision|projector)\.",))
    refusal = config.overrides.image_refusal if "vision_config" in config else None
    return replace(text, naming=naming, image_refusal=refusal)


@dataclass(frozen=True)
class TowerOptions:
    norms: NormStyle
    activation: Activation
    has_bias: bool = True
    """Whether the linear layers of attention and of the MLP have one."""
    gated_mlp: bool = False


class VisionTower(Layers):
    """Pre-norm layers with bidirectional attention. A family overrides any block that differs."""

    def __init__(self, config: Config, options: TowerOptions) -> None:
        """`config` is the tower's section, under CLIP's keys."""
        super().__init__(config, options.norms)
        config.refuse("num_channels", unless=3)
        self.options = options
        self.hidden = config.size("hidden_size")
        self.layers = read_count(config, "num_hidden_layers", 12)
        self.heads = config.size("num_attention_heads", 12)
        has_size = "head_dim" in config
        self.head_size = (
            config.size("head_dim") if has_size else head_size_of(config, self.hidden, self.heads)
        )
        self.rotation: Value | None = None
        """The angles of RoPE, once `use_rope` has traced them."""

    def embed_patches(self, patches: Value, has_bias: bool) -> Value:
        """From the rows of `trace.features` to [patches, hidden]."""
        name = "vision.embeddings.patch_embedding"
        return self.linear(patches, name, self.hidden, has_bias, "exact")

    def rope_frequencies(self, width: int, default_theta: float = 10_000) -> Frequencies:
        """The frequencies of plain RoPE over `width` values, from the tower's own base."""
        settings = self.config.section("rope_parameters")
        settings.choice("rope_type", ("axial", "default"), "axial")
        theta = settings.number("rope_theta", self.config.number("rope_theta", default_theta))
        return np.asarray(theta ** -(np.arange(0, width, 2) / width))

    def use_rope(self, by_row: Frequencies, by_column: Frequencies) -> None:
        """Gives all layers 2-D RoPE: a head's first pairs turn by the row, the rest by column."""
        axes = (0,) * len(by_row) + (1,) * len(by_column)
        frequencies = (*by_row.tolist(), *by_column.tolist())
        self.rotation = self.trace.emit(Rotation(frequencies, positions=self.grid(), axes=axes))

    def grid(self) -> Value:
        """[patches, (row, column)]. Trace it once."""
        return self.trace.emit(Input("grid", 2, "i32"))

    def layers_before(self, config: Config, key: str) -> range:
        """The layers that make the hidden state which `key` numbers, as transformers does."""
        last = config.values[key]
        if type(last) is not int or not -self.layers <= last <= self.layers:
            raise config.error(f"{key} must be one of the tower's layers, not {last!r}")
        return range(last % (self.layers + 1))

    def encode(self, x: Value, layers: Sequence[int] | None = None) -> Value:
        """Runs x of [patches, hidden] through these layers, and by default through all."""
        for index in range(self.layers) if layers is None else layers:
            x = self.layer(x, f"vision.encoder.layers.{index}", index)
        return x

    def layer(self, x: Value, name: str, index: int) -> Value:
        attended = self.attention(self.norm(x, f"{name}.layer_norm1"), f"{name}.self_attn", index)
        x = self.trace.add(x, attended)
        return self.trace.add(x, self.mlp(self.norm(x, f"{name}.layer_norm2"), f"{name}.mlp"))

    def attention(self, x: Value, name: str, index: int) -> Value:
        trace, has_bias = self.trace, self.options.has_bias
        widths = dict.fromkeys(("q_proj", "k_proj", "v_proj"), self.heads * self.head_size)
        queries, keys, values = self.projections(x, name, widths, has_bias)
        if self.rotation is not None:
            queries = trace.rope(queries, self.rotation, self.head_size)
            keys = trace.rope(keys, self.rotation, self.head_size)
        attended = trace.attention(queries, (keys, values), self.attention_style(index), None)
        return self.linear(attended, f"{name}.o_proj", x.width, has_bias)

    def attention_style(self, index: int) -> AttentionStyle:
        return AttentionStyle(self.head_size, self.head_size**-0.5, "bidirectional")

    def mlp(self, x: Value, name: str) -> Value:
        options, width = self.options, self.config.size("intermediate_size", 3072)
        block = self.gated_mlp if options.gated_mlp else self.plain_mlp
        return block(x, name, width, options.activation, options.has_bias)

    def naming(self) -> Naming | None:
        """Fusions and other changes of the tower's tensors, under their usual names."""
        return None

    def join(
        self,
        text: ModelPlan,
        tokens: Value | Mapping[str, Program],
        images: ImageInput,
        aliases: Mapping[str, str],
        ignored: tuple[str, ...] = (),
    ) -> ModelPlan:
        """Adds the "vision" program, whose result `tokens` stands for an image in the prompt.

        A family with more programs, such as one for learned separators, gives them all by name.
        `aliases` bring the checkpoint's names to the plan's.
        """
        programs = {"vision": self.trace.program(tokens)} if isinstance(tokens, Value) else tokens
        naming = text.naming.extended({**aliases, **_ALIASES}, ignored)
        return replace(
            text,
            programs={**text.programs, **programs},
            weights={**text.weights, **self.trace.weights},
            naming=replace(naming, tower=self.naming()),
            images=images,
        )


class SquareTower(VisionTower):
    """CLIP or SigLIP, which take square tiles of one size, with a learned row for each position."""

    def __init__(self, config: Config, is_clip: bool) -> None:
        epsilon = config.number("layer_norm_eps", 1e-5 if is_clip else 1e-6)
        usual_function = "quick_gelu" if is_clip else "gelu_pytorch_tanh"
        function = read_activation(config, "hidden_act", usual_function)
        super().__init__(config, TowerOptions(NormStyle(epsilon, layer_norm=True), function))
        self.is_clip = is_clip
        self.tile_size = config.size("image_size", 224)
        self.patch_size = config.size("patch_size", 32 if is_clip else 16)
        if self.patch_size > self.tile_size:
            raise config.error("patch_size is larger than image_size")
        self.rows = (self.tile_size // self.patch_size) ** 2 + is_clip
        """Of a tile. CLIP has one for its class token first, which one more column marks."""

    def embed(self) -> Value:
        """The first layer's input, [rows, hidden]."""
        trace, name, pixels = self.trace, "vision.embeddings", 3 * self.patch_size**2
        if self.is_clip:
            patches, is_class = trace.features(pixels + 1).split(pixels, 1)
            x = self.embed_patches(patches, has_bias=False)
            class_row = trace.constant(self.vector(f"{name}.class_embedding", self.hidden))
            x = trace.add(x, trace.multiply(class_row, is_class))
        else:
            x = self.embed_patches(trace.features(pixels), has_bias=True)
        table = self.embedding_table(f"{name}.position_embedding", self.rows, self.hidden)
        x = trace.add(x, trace.embed(table, "positions"))
        return self.norm(x, "vision.pre_layrnorm") if self.is_clip else x  # Spelled so in CLIP.
