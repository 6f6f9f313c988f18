"""How a family differs from Llama in GGUF files.

A family's file declares its layout, and the loader follows it without knowing any family.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.naming import fused

# The rows are listed before any tensor is checked against a header's sizes.
_MOST_FUSED_ROWS = 2**20
REQUIRED_KEYS = "_required_keys"
"""An entry of a config that a loader wrote: keys that the family must read, each with its name in
the file. So a setting cannot be lost between a shared table and a family that lacks it."""


@dataclass(frozen=True)
class GgufHeader:
    """What a GGUF file says of its model."""

    metadata: Mapping[str, Any]
    """All keys. Those under the architecture's name are also here without that prefix.

    A file is refused if it sets one of those that no one reads with `[]` or `get`.
    """
    shapes: Mapping[str, tuple[int, ...]]
    """Of each tensor, by its name in the file."""
    read_vector: Callable[[str], list[float]]
    """The values of a tensor that holds settings and no weights, such as RoPE's factors."""
    is_own: bool = False
    """Whether `tokenmill convert` wrote the file."""

    def has_in_layer(self, tensor: str) -> bool:
        """Whether the first layer has a tensor such as "attn_q.bias"."""
        return f"blk.0.{tensor}" in self.shapes

    def layers_with(self, tensor: str) -> list[bool]:
        """For each layer, whether it has a tensor such as "ssm_a"."""
        layers = range(len(self.per_layer("block_count")))
        return [f"blk.{index}.{tensor}" in self.shapes for index in layers]

    def per_layer(self, key: str) -> list[Any]:
        """A key's value for each layer, whether the file has one or an array. None if it is absent.

        The layers that only predict further tokens (MTP) are left out.
        """
        layers = self.metadata["block_count"] - self.metadata.get("nextn_predict_layers", 0)
        value = self.metadata.get(key)
        return value[:layers] if isinstance(value, list) else [value] * int(layers)

    def may_omit_window(self, window: int) -> bool:
        """Whether the converter may have left out a window of so many tokens that would matter."""
        context = self.metadata.get("context_length")
        fits_in_window = isinstance(context, int) and context <= window
        return not (self.is_own or fits_in_window or "attention.sliding_window" in self.metadata)

    @property
    def has_qkv_bias(self) -> bool:
        return self.has_in_layer("attn_q.bias") or self.has_in_layer("attn_qkv.bias")


ConfigFromGguf = Callable[[GgufHeader, Mapping[str, Any]], dict[str, Any]]
"""Takes the header and the config that the shared keys gave, and returns further entries."""


@dataclass(frozen=True)
class GgufTensor:
    """The file's tensor for one of a plan's, and how llama.cpp's converter changed it.

    Picking rows and reordering columns keep a quantized tensor as it is. Changing values does not.
    """

    name: str
    """With its ending, if it has one, and without the layer: "ssm_dt.bias"."""
    rows: Sequence[int] | None = None
    """For each of the plan's rows, or values of a vector, its place in the file's tensor."""
    total_rows: int | None = None
    """Of the file's tensor, if the plan's is only a part of it."""
    columns: Sequence[int] | None = None
    """For each of the plan's columns, its place in the file's tensor."""
    transposed_blocks: int = 0
    """The plan's matrix is so many blocks of those rows, each transposed."""
    scale: float = 1.0
    offset: float = 0.0
    """The file holds the plan's value * scale + offset."""
    is_negative_exp: bool = False
    """Whether the file holds -exp(value), as for Mamba's A_log."""

    @property
    def changes_values(self) -> bool:
        return self.scale != 1 or self.offset != 0 or self.is_negative_exp


def fused_tensor(name: str, widths: Mapping[str, int], groups: int = 1) -> dict[str, GgufTensor]:
    """Tensors that the file stacks in one. With `groups`, each is cut into so many, in turns."""
    if (total := sum(widths.values())) > _MOST_FUSED_ROWS:
        raise ModelLoadError(f"{name} would have {total} rows; the limit is {_MOST_FUSED_ROWS}.")
    return {
        part: GgufTensor(name, pick.rows(), pick.total)
        for part, (_, pick) in fused(name, widths, groups).items()
    }


GgufSources = Sequence[Mapping[str, GgufTensor]]
"""Tables from a plan's tensors, with their endings and without the layer or the expert's number.

The first entry whose tensor the file has is taken, so later tables serve other converters' files.
"""


@dataclass(frozen=True)
class GgufLayout:
    """One GGUF architecture's exceptions to `loaders/gguf/settings.py` and `naming.py`."""

    architecture: str
    keys: Mapping[str, str] = field(default_factory=dict)
    """From keys of config.json to further metadata keys, without the architecture's prefix."""
    config: ConfigFromGguf = lambda header, config: {}
    """For the entries of the config that no single key gives."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """From a plan's module to the file's, both without the layer: {"mlp.gate": "ffn_gate_inp"}.

    An entry may also name a whole tensor: {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}.
    """
    sources: Callable[[Mapping[str, Any]], GgufSources] = lambda config: ()
    """For tensors that the converter fused, reordered or changed. It takes the file's config."""
    permutes_qk: bool = False
    """Whether llama.cpp's converter reorders each query and key head for interleaved RoPE."""
    reads_rope_freqs: bool = False
    """Whether llama.cpp applies the tensor rope_freqs, in which a writer may store a scaling."""
    accepted_keys: tuple[str, ...] = ()
    """Metadata keys that are not read, since they have no effect on this architecture."""
    fixed_keys: Mapping[str, Any] = field(default_factory=dict)
    """Metadata keys, each with the only value that the family runs."""
    other_names: tuple[str, ...] = ()
    """Further names of the architecture, such as Ollama's."""
    is_encoder: bool = False
    """Whether its models attend in both directions and generate nothing, whatever a file says."""
    model_type: str = ""
    """The family that runs the file, unless `config` names another. The lookup fills it in."""


FindGgufLayout = Callable[[str, str], GgufLayout]
"""Takes an architecture and the file's name, for the error that it raises if no family has it."""


@dataclass(frozen=True)
class ProjectorHeader:
    """What an mmproj file says of its vision tower, and the text model that it is to join."""

    metadata: Mapping[str, Any]
    """Its keys, without "clip." and "vision."."""
    shapes: Mapping[str, tuple[int, ...]]
    """Of each tensor, by its name in a plan."""
    tower: Mapping[str, Any]
    """The sizes that all towers have, under the keys of CLIP's vision_config."""
    text: Mapping[str, Any]
    """The text model's config."""
    token_id: Callable[[str], int | None]
    is_ollamas: bool
    """Whether the tower lies within a model's file that Ollama's converter wrote."""

    def token(self, *spellings: str) -> int:
        """The first of these tokens that the text model has."""
        for spelling in spellings:
            if (token := self.token_id(spelling)) is not None:
                return token
        raise ModelLoadError(f"The model's vocabulary lacks the token {spellings[0]}.")


@dataclass(frozen=True)
class TowerTensor:
    """Where an mmproj file has one of a plan's tensors, and how the converter rearranged it."""

    name: str | None = None
    """Its name after the aliases, if that is not the plan's."""
    member: int | None = None
    """The index along an extra first axis."""
    rows: Sequence[int] | None = None
    """For each of the plan's rows, its place in the file's tensor."""
    view: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()
    """The plan's values are the file's in the shape `view`, transposed to this order of axes."""


@dataclass(frozen=True)
class ProjectorLayout:
    """One projector type's exceptions to `loaders/gguf/projector.py`."""

    kind: str
    """The value of `clip.projector_type`."""
    config: Callable[[ProjectorHeader], dict[str, Any]]
    """The entries of config.json beside `text_config`."""
    image_settings: Callable[[ProjectorHeader], dict[str, Any]] = lambda header: {}
    """Those of preprocessor_config.json. The file's mean and deviation go over them."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Patterns and replacements from the file's tensor names to a plan's. They apply first."""
    changes: Callable[[ProjectorHeader], Mapping[str, TowerTensor]] = lambda header: {}
    """What the converter did to a tensor, by the plan's name without the layer."""
    architectures: tuple[str, ...] = ()
    """Those of the text models that it fits. Without any, it fits all."""
    states_width: bool = True
    """Whether `projection_dim` is the width of the text model."""
    refused_keys: tuple[str, ...] = ()
    """Keys that mark a variant which the family does not run."""
    other_kinds: tuple[str, ...] = ()
    model_type: str = ""
    """The family that runs the whole model, unless `config` names another. The lookup sets it."""
