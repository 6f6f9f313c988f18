"""What a model is given: tokens, and inputs that an encoder must see whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.ir.arrays import F32


@dataclass(frozen=True)
class EncoderInput:
    """One input of a program that keeps no state: a text, or a tile of an image."""

    program: str
    tokens: Sequence[int]
    """Negative tokens take the rows of `features` in turn."""
    out_rows: range
    token_types: Sequence[int] | None = None
    positions: Sequence[int] | None = None
    features: Callable[[], F32] | None = None


@dataclass(frozen=True)
class Attachment:
    """The encoder input's output rows stand in a prompt from `start` on."""

    encoder_input: EncoderInput
    start: int

    @property
    def stop(self) -> int:
        return self.start + len(self.encoder_input.out_rows)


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
