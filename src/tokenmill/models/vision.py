"""The vision transformers of CLIP and SigLIP, and how one joins a text model."""

from collections.abc import Mapping
from dataclasses import replace

from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import family_of
from tokenmill.models.layers import Layers, NormStyle, head_size_of, read_activation, read_count

_ALIASES = {
    r"^(vision\..*)\.out_proj\.": r"\1.o_proj.",
    r"^(vision\..*)\.fc1\.": r"\1.up_proj.",
    r"^(vision\..*)\.fc2\.": r"\1.down_proj.",
}


def plan_text_model(config: Config) -> ModelPlan:
    """Traces the decoder that a multimodal config holds under `text_config`."""
    model = family_of(config).model(config)
    # An image's rows enter at the embedding, and must not be scaled as Gemma's tokens are.
    if not isinstance(model, Decoder) or model.options.embedding_scale != 1:
        raise config.error(f"model_type {config.text('model_type')!r} is not supported with images")
    return model.plan()


class VisionTower(Layers):
    def __init__(self, config: Config, is_clip: bool) -> None:
        epsilon = config.number("layer_norm_eps", 1e-5 if is_clip else 1e-6)
        super().__init__(config, NormStyle(epsilon, layer_norm=True))
        config.refuse("num_channels", unless=3)
        self.is_clip = is_clip
        self.hidden = config.size("hidden_size")
        self.layers = read_count(config, "num_hidden_layers", 12)

    def encode(self, images: ImageInput, layers: int) -> Value:
        """The hidden states of a tile's patches, [patches, hidden], after the first `layers`."""
        trace, config = self.trace, self.config
        x = self._embed(images)
        heads = config.size("num_attention_heads", 12)
        size = head_size_of(config, self.hidden, heads)
        style = AttentionStyle(size, size**-0.5, "bidirectional")
        function = read_activation(
            config, "hidden_act", "quick_gelu" if self.is_clip else "gelu_pytorch_tanh"
        )
        width = config.size("intermediate_size", 3072)
        for index in range(layers):
            name = f"vision.encoder.layers.{index}"
            normed = self.norm(x, f"{name}.layer_norm1")
            x = trace.add(x, self.self_attention(normed, f"{name}.self_attn", heads, style, True))
            normed = self.norm(x, f"{name}.layer_norm2")
            x = trace.add(x, self.plain_mlp(normed, f"{name}.mlp", width, function, has_bias=True))
        return x

    def join(
        self,
        text: ModelPlan,
        tokens: Value,
        images: ImageInput,
        aliases: Mapping[str, str],
        ignored: tuple[str, ...] = (),
    ) -> ModelPlan:
        """Adds the "vision" program, whose result `tokens` stands for an image in the prompt."""
        return replace(
            text,
            programs={**text.programs, "vision": self.trace.program(tokens)},
            weights={**text.weights, **self.trace.weights},
            naming=text.naming.extended({**aliases, **_ALIASES}, ignored),
            images=images,
        )

    def _embed(self, images: ImageInput) -> Value:
        trace, name, pixels = self.trace, "vision.embeddings", 3 * images.patch_size**2
        if images.rows <= images.has_class_row:
            raise self.config.error("patch_size is larger than image_size")
        patches = trace.features(pixels + self.is_clip)
        if self.is_clip:
            patches, is_class = patches.split(pixels, 1)
        x = self.linear(patches, f"{name}.patch_embedding", self.hidden, not self.is_clip, "exact")
        if self.is_clip:
            class_row = trace.constant(self.vector(f"{name}.class_embedding", self.hidden))
            x = trace.add(x, trace.multiply(class_row, is_class))
        table = self.embedding_table(f"{name}.position_embedding", images.rows, self.hidden)
        x = trace.add(x, trace.embed(table, "positions"))
        return self.norm(x, "vision.pre_layrnorm") if self.is_clip else x  # Spelled so in CLIP.
