"""What a model is given: tokens, and inputs that an encoder must see whole."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.contracts.batch import F32


@dataclass(frozen=True)
class Passage:
    """One input of a program that keeps no state: a text, or a tile of an image."""

    program: str
    tokens: Sequence[int]
    """Negative ones take the rows of `features` in turn."""
    out_rows: range
    token_types: Sequence[int] | None = None
    positions: Sequence[int] | None = None
    features: Callable[[], F32] | None = None


@dataclass(frozen=True)
class Attachment:
    """The passage's output rows stand in a prompt from `start` on."""

    passage: Passage
    start: int

    @property
    def stop(self) -> int:
        return self.start + len(self.passage.out_rows)


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    attachments: Sequence[Attachment] = ()
    source_length: int = 0
    """How many of the first tokens are the source of an encoder-decoder model."""

    @property
    def given_length(self) -> int:
        """As usage counts it."""
        return self.source_length or len(self.tokens)


def stand_ins(passage: Passage, content: bytes) -> list[int]:
    """A negative token for each output row. They are digests, so that cached pages find them."""
    digests = np.frombuffer(hashlib.shake_256(content).digest(8 * len(passage.out_rows)), "<i8")
    tokens: list[int] = (digests | np.int64(-(2**63))).tolist()
    return tokens


def source_prompt(passage: Passage, content: bytes, start_tokens: Sequence[int]) -> Prompt:
    source = stand_ins(passage, content)
    return Prompt([*source, *start_tokens], [Attachment(passage, 0)], len(source))
