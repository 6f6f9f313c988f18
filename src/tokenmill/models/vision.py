"""The vision transformers of CLIP and SigLIP, and how one joins a text model."""

from collections.abc import Mapping
from dataclasses import replace

from tokenmill.ir.ops import AttentionStyle, Value
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.builder import Builder, NormStyle, head_size_of, read_activation, read_count
from tokenmill.models.config import Config

_ALIASES = {
    r"^(vision\..*)\.out_proj\.": r"\1.o_proj.",
    r"^(vision\..*)\.fc1\.": r"\1.up_proj.",
    r"^(vision\..*)\.fc2\.": r"\1.down_proj.",
}


class VisionTower(Builder):
    def __init__(self, config: Config, is_clip: bool) -> None:
        epsilon = config.number("layer_norm_eps", 1e-5 if is_clip else 1e-6)
        super().__init__(config, NormStyle(epsilon, centers=True))
        config.refuse("num_channels", unless=3)
        self.is_clip = is_clip
        self.hidden = config.size("hidden_size")
        self.layers = read_count(config, "num_hidden_layers", 12)

    def see(self, images: ImageInput, layers: int) -> Value:
        """The rows of a tile after so many layers."""
        trace, config = self.trace, self.config
        x = self._embed(images)
        heads = config.size("num_attention_heads", 12)
        size = head_size_of(config, self.hidden, heads)
        style = AttentionStyle(size, size**-0.5, "whole")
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
        """`tokens` are the rows that stand for an image in the text model."""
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
        table = self.lookup(f"{name}.position_embedding", images.rows, self.hidden)
        x = trace.add(x, trace.embed(table, "positions"))
        return self.norm(x, "vision.pre_layrnorm") if self.is_clip else x  # Spelled so in CLIP.
