"""What a model is given: tokens, and inputs that an encoder must see whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenmill.ir.arrays import F32, I32


@dataclass(frozen=True)
class EncoderInput:
    """One input of a program that keeps no state: a text, or a tile of an image."""

    program: str
    tokens: Sequence[int]
    """Negative tokens take the rows of `features` in turn."""
    out_rows: Sequence[int]
    token_types: Sequence[int] | None = None
    positions: Sequence[int] | None = None
    features: Callable[[], F32] | None = None
    inputs: Mapping[str, F32 | I32] = field(default_factory=dict)
    """The program's named inputs, each with a row for each token."""
    deepstack_width: int = 0
    """So many last columns of the output go to the decoder's layers, and not to its embedding."""


@dataclass(frozen=True)
class Attachment:
    """The encoder input's output rows stand in a prompt from `start` on."""

    encoder_input: EncoderInput
    start: int
    rows: range | None = None
    """Which of the output rows, if not all. Other attachments may then share the input."""
    grid: tuple[int, int] | None = None
    """The rows' height and width as a picture, for a model with positions on several axes."""

    @property
    def stop(self) -> int:
        return self.start + len(self.encoder_input.out_rows if self.rows is None else self.rows)


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    attachments: Sequence[Attachment] = ()
    source_length: int = 0
    """How many of the first tokens are the source of an encoder-decoder model."""

    @property
    def given_length(self) -> int:
        """The number of prompt tokens that a reply's usage reports."""
        return self.source_length or len(self.tokens)
