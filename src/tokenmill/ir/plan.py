"""A traced model: its programs, the weights that they read and the state that they keep."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Activation, Program
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.state import CacheFormat, StateGroup
from tokenmill.ir.weights import WeightSpec

Task = Literal["generate", "embed", "classify", "tag", "answer", "caption", "transcribe"]
"""What a model is for. "classify" scores whole texts, and "tag" each of their tokens."""


@dataclass(frozen=True)
class DenseLayer:
    name: str
    width: int
    has_bias: bool
    function: Activation


@dataclass(frozen=True)
class Pooling:
    """How the rows of a text become one vector."""

    mode: Literal["first", "last", "mean"]
    dense: tuple[DenseLayer, ...] = ()
    normalizes: bool = False
    longest: int | None = None
    """The most tokens that the model was trained to embed."""
    lowers_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    """Texts to put ahead of an input, by name."""
    dimensions: int | None = None
    """How much of the finished vector is kept."""
    default_prompt: str | None = None
    skips_prompt: bool = False
    """Whether the prompt's rows are left out of the pooling."""
    is_prompted: bool = False
    """Whether this is a decoder that reads a query and a document in a template, to rerank."""
    answer_tokens: tuple[int, ...] = ()
    """Where that has no head of its own: its token for "yes", and perhaps that for "no"."""


@dataclass(frozen=True)
class Classes:
    labels: tuple[str, ...]
    scoring: Literal["softmax", "sigmoid", "raw"]
    padding: int | None = None
    """A decoder is read at its last token that is not this one."""


@dataclass(frozen=True)
class ImageInput:
    """How pictures reach the "vision" program, and its output the prompt."""

    token: int | None
    """The placeholder that the chat template writes once for each picture.

    Without one, the text after a picture is tokenized as a text of its own, as by Phi-3 Vision.
    """
    rows: int
    """The most rows that one tile gives the program."""
    cut: Callable[..., Any] = field(compare=False, repr=False)
    """The family's image processor, a `Cut` of `contracts/pictures.py`."""
    row_token: int | None = None
    """The token that transformers has for each of a picture's rows, if that is not `token`."""
    span_tokens: int = 0
    """The most tokens of a tile, if the text model lets them see each other."""
    marker: str = "{}"
    """Stands for a picture where the chat template takes only text. {} is the placeholder."""


@dataclass(frozen=True)
class SourceInput:
    """An encoder's output begins each sequence, and the "source" program stores it.

    The source and the reply may each be as long as the context window.
    """

    start_tokens: tuple[int, ...]


@dataclass(frozen=True)
class AudioInput:
    """The source is a window of a log-mel spectrogram, and always has `rows` rows.

    Row n of the encoder's input holds the five frames around frame 2n, and then a column that is 0
    only in the first row. The context window counts only the reply and its prompt.
    """

    mel_bins: int
    rows: int


@dataclass(frozen=True)
class ModelPlan:
    programs: Mapping[str, Program]
    """The programs by name. "main" gives logits, while "encoder" and "vision" take whole inputs."""
    weights: Mapping[str, WeightSpec]
    state: tuple[StateGroup, ...]
    context_window: int
    vocabulary_size: int
    naming: Naming = field(default_factory=Naming)
    pooling: Pooling | None = None
    classes: Classes | None = None
    images: ImageInput | None = None
    source: SourceInput | None = None
    task: Task = "generate"
    audio: AudioInput | None = None
    image_refusal: str | None = field(default=None, compare=False)
    """Why a model that was trained with a vision tower runs without it."""
    chat_needs_bos: bool = False
    """Whether the model's processor adds the tokenizer's BOS, which its template leaves out."""

    @property
    def chief_program(self) -> str:
        """The name of the program that does most of the work, and that ranks share."""
        return "main" if self.pooling is None else "encoder"

    @property
    def token_types(self) -> int:
        """How many kinds of segment the model tells apart."""
        embeds = (
            op for program in self.programs.values() for op in program.ops if isinstance(op, Embed)
        )
        return next(
            (self.weights[str(op.table)].rows for op in embeds if op.index == "token_types"), 1
        )

    def without_unused_weights(self) -> "ModelPlan":
        used = set().union(*(program.weight_names() for program in self.programs.values()))
        return replace(self, weights={n: spec for n, spec in self.weights.items() if n in used})

    @property
    def cache_format(self) -> CacheFormat:
        return self.state[0].format if self.state else "f16"

    def with_cache_format(self, format: CacheFormat) -> "ModelPlan":
        return replace(self, state=tuple(replace(group, format=format) for group in self.state))
