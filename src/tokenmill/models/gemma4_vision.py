"""Gemma 4's vision: a tower over a picture of any shape, or in the unified models one projection.

Either gives a row for each square of patches, in the text model's width.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokenmill.contracts.pictures import Piece
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.plan import ImageInput, ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.image_processor import ImageProcessor, Pixels
from tokenmill.models.layers import NormStyle, read_activation
from tokenmill.models.vision import TowerOptions, VisionTower

if TYPE_CHECKING:
    from PIL.Image import Image

TOWER_ALIASES = {
    r"^(model\.)?embed_vision\.(multimodal_embedder\.)?embedding_projection": "projector.linear",
    r"^(model\.)?(vision_tower|vision_embedder|embed_vision)\.": "vision.",
    r"^vision\.(patch_embedder\.input_proj|patch_dense)\.": "vision.embeddings.patch_embedding.",
    r"^vision\.(patch_embedder\.position_embedding_table|pos_embedding)": (
        "vision.embeddings.position_embedding.weight"
    ),
    r"^(vision\..*)\.linear\.": r"\1.",
    r"^(vision\..*)\.input_layernorm\.": r"\1.layer_norm1.",
    r"^(vision\..*)\.pre_feedforward_layernorm\.": r"\1.layer_norm2.",
}
_TOKENS = {"boi_token_id": 255999, "eoi_token_id": 258882, "image_token_id": 258880}
_POSITIONS = "vision.embeddings.position_embedding"
_TOWER_DEFAULTS = {"hidden_size": 768, "num_hidden_layers": 16, "head_dim": 64}
# The smallest of the budgets that the models were trained with.
_COARSE_TOKENS = 70


class Gemma4Processor(ImageProcessor):
    """Scales a picture up or down until it fills a budget of tokens, and keeps its shape.

    The tower finds a patch's column in its position, and its row in its token type.
    """

    defaults = {"do_normalize": False, "image_mean": 0, "image_std": 1}  # noqa: RUF012
    has_channels_last = True

    def __init__(self, tower: "Gemma4Tower | UnifiedEmbedder", opening: int, closing: int) -> None:
        super().__init__(tower.config, tower.patch_size, tower.fold)
        self._opening, self._closing = opening, closing
        self._centers = isinstance(tower, Gemma4Tower)
        budget = self.settings.size("max_soft_tokens", 280)
        if budget * self.fold > tower.positions:
            raise self.settings.error(f"max_soft_tokens is {budget}, too many for the model")
        self.most_tokens = min(budget, tower.config.overrides.max_image_tokens)

    def cut(self, image: "Image", is_coarse: bool) -> list[Piece]:
        budget = min(self.most_tokens, _COARSE_TOKENS) if is_coarse else self.most_tokens
        side, (width, height) = self.patch_size * self.fold, image.size
        factor = math.sqrt(budget * side**2 / (width * height))
        columns, rows = int(factor * width / side), int(factor * height / side)
        if not rows:
            columns, rows = max(1, min(width // height, budget)), 1
        elif not columns:
            columns, rows = 1, min(height // width, budget)
        image = self.resized(image, columns * side, rows * side)
        grid = self.patch_grid(image)
        tile = self.tile(image, positions=grid[:, 1].tolist(), token_types=grid[:, 0].tolist())
        return [self._opening, tile, self._closing]

    def patches(self, pixels: Pixels, grid: I32) -> F32:
        values = super().patches(pixels, grid)
        return 2 * values - 1 if self._centers else values


class Gemma4Tower(VisionTower):
    """Its layers have Gemma's norms. Those of E2B and E4B clip every product's input and output."""

    def __init__(self, config: Config) -> None:
        config = config.with_defaults(**_TOWER_DEFAULTS)
        function = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
        norms = NormStyle(config.number("rms_norm_eps", 1e-6))
        super().__init__(config, TowerOptions(norms, function, has_bias=False, gated_mlp=True))
        self.patch_size = config.size("patch_size", 16)
        self.fold = config.size("pooling_kernel_size", 3)
        self.positions = config.size("position_embedding_size", 10240)
        self._clips = config.flag("use_clipped_linears", False)
        # Each half of a head is rotated by itself: the first by the column, the second by the row.
        frequencies = tuple(self.rope_frequencies(self.head_size // 2, 100).tolist())
        grid = self.grid()
        self._rotations = [
            self.trace.emit(Rotation(frequencies, positions=grid, axes=(axis,) * len(frequencies)))
            for axis in (1, 0)
        ]

    def pooled(self) -> Value:
        trace, hidden = self.trace, self.hidden
        x = self.embed_patches(trace.features(3 * self.patch_size**2), has_bias=False)
        by_column, by_row = (
            trace.weight({f"{_POSITIONS}.weight[{axis}]": self.positions}, hidden, "exact")
            for axis in range(2)
        )
        places = trace.add(trace.embed(by_column, "positions"), trace.embed(by_row, "token_types"))
        x = trace.scale(trace.mean_rows(self.encode(trace.add(x, places))), hidden**0.5)
        if not self.config.flag("standardize", False):
            return x
        x = trace.subtract(x, trace.constant(self.vector("vision.std_bias", hidden), x.rows))
        return trace.multiply(x, trace.constant(self.vector("vision.std_scale", hidden), x.rows))

    def layer(self, x: Value, name: str, index: int) -> Value:
        attended = self.attention(self.norm(x, f"{name}.layer_norm1"), f"{name}.self_attn", index)
        x = self.trace.add(x, self.norm(attended, f"{name}.post_attention_layernorm"))
        output = self.mlp(self.norm(x, f"{name}.layer_norm2"), f"{name}.mlp")
        return self.trace.add(x, self.norm(output, f"{name}.post_feedforward_layernorm"))

    def attention(self, x: Value, name: str, index: int) -> Value:
        trace, size = self.trace, self.head_size
        shared = self.config.size("num_key_value_heads", 12) * size
        widths = {"q_proj": self.heads * size, "k_proj": shared, "v_proj": shared}
        queries, keys, values = self._clipped(x, name, widths)
        queries = self._rotated(self.norm(queries, f"{name}.q_norm", size))
        keys = self._rotated(self.norm(keys, f"{name}.k_norm", size))
        values = trace.norm(values, size, self.norms.epsilon)
        style = AttentionStyle(size, 1.0, "bidirectional")
        attended = trace.attention(queries, (keys, values), style, None)
        return self._clipped(attended, name, {"o_proj": x.width})[0]

    def mlp(self, x: Value, name: str) -> Value:
        if not self._clips:
            return super().mlp(x, name)
        width = self.config.size("intermediate_size", 3072)
        gate, up = self._clipped(x, name, {"gate_proj": width, "up_proj": width})
        hidden = self.trace.multiply(self.trace.activate(gate, self.options.activation), up)
        return self._clipped(hidden, name, {"down_proj": x.width})[0]

    def naming(self) -> Naming:
        return Naming()  # It finds the members of the stacked position table.

    def _rotated(self, heads: Value) -> Value:
        for half, rotation in enumerate(self._rotations):
            offset = half * rotation.width
            heads = self.trace.emit(Rope(heads, rotation, self.head_size, offset=offset))
        return heads

    def _clipped(self, x: Value, name: str, widths: Mapping[str, int]) -> list[Value]:
        """The projections. Each clips x to bounds of its own, so they cannot be one product."""
        if not self._clips:
            return self.projections(x, name, widths, has_bias=False)
        outputs = []
        for layer, width in widths.items():
            own = f"{name}.{layer}"
            output = self.linear(self._clip(x, f"{own}.input"), own, width)
            outputs.append(self._clip(output, f"{own}.output"))
        return outputs

    def _clip(self, x: Value, name: str) -> Value:
        bounds = self.trace.weight({f"{name}_min": 1, f"{name}_max": 1})
        return self.trace.emit(Clamp(x, bounds=bounds))


class UnifiedEmbedder(VisionTower):
    """A tower without layers, whose one patch is the whole square of a token."""

    def __init__(self, config: Config) -> None:
        width = config.size("mm_embed_dim", 3840)
        config = config.with_values(hidden_size=width, num_attention_heads=1)
        super().__init__(config, TowerOptions(NormStyle(1e-5, layer_norm=True), "identity"))
        self.patch_size = config.size("patch_size", 16) * config.size("pooling_kernel_size", 3)
        self.fold = 1
        self.positions = config.size("mm_posemb_size", 1120)

    def pooled(self) -> Value:
        trace, hidden = self.trace, self.hidden
        x = self.norm(trace.features(3 * self.patch_size**2), "vision.patch_ln1")
        x = self.norm(self.embed_patches(x, has_bias=True), "vision.patch_ln2")
        table = self.embedding_table(_POSITIONS, self.positions, 2 * hidden)
        by_column, _ = trace.embed(table, "positions").split(hidden, hidden)
        _, by_row = trace.embed(table, "token_types").split(hidden, hidden)
        x = trace.add(x, trace.add(by_column, by_row))
        return trace.output_rows(self.norm(x, "vision.pos_norm"))


def with_tower(text: ModelPlan, config: Config, width: int, has_spans: bool) -> ModelPlan:
    """`config` is the outer one, and `width` the text model's."""
    config, section = config.with_defaults(**_TOKENS), config.section("vision_config")
    is_unified = config.text("model_type").startswith("gemma4_unified")
    tower = UnifiedEmbedder(section) if is_unified else Gemma4Tower(section)
    x = tower.pooled()
    x = tower.trace.norm(x, x.width, section.number("rms_norm_eps", 1e-6))
    # The text model scales all of its input, and a picture's rows must stay as they are.
    tokens = tower.trace.scale(tower.linear(x, "projector.linear", width), width**-0.5)
    opening, closing, token = (config.token(key, text.vocabulary_size) for key in _TOKENS)
    processor = Gemma4Processor(tower, opening, closing)
    most = processor.most_tokens
    images = ImageInput(token, most * tower.fold**2, processor.cut, span_tokens=most * has_spans)
    return tower.join(text, tokens, images, TOWER_ALIASES)
