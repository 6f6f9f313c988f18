"""Frames an encoder's texts with its special tokens, and puts its outputs into a prompt."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from tokenmill.contracts.prompt import Attachment, EncoderInput, Prompt
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Run:
    """A run of special tokens, or with None the place of a text."""

    tokens: list[int] | None
    token_type: int


class Framing:
    """Puts special tokens such as [CLS] and [SEP] around texts.

    The tokenizers library does that too, but its truncation is quadratic for a long pair.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def overhead(self, texts: int) -> int:
        return sum(len(run.tokens or ()) for run in self._runs[texts - 1])

    def opening(self) -> list[int]:
        """The special tokens ahead of a single text."""
        runs = self._runs[0]
        first = next(index for index, run in enumerate(runs) if run.tokens is None)
        return [token for run in runs[:first] for token in run.tokens or ()]

    def frame(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """The framed tokens, and the token type id of each."""
        tokens: list[int] = []
        types: list[int] = []
        unused = iter(texts)
        for run in self._runs[len(texts) - 1]:
            own = next(unused) if run.tokens is None else run.tokens
            tokens += own
            types += [run.token_type] * len(own)
        return tokens, types

    def unframe(self, tokens: Sequence[int]) -> list[int] | None:
        """The text within the special tokens. None if they are not there, or the model has none."""
        start = len(self.opening())
        inner = list(tokens[start : len(tokens) - self.overhead(1) + start])
        return inner if self.overhead(1) and self.frame([inner])[0] == list(tokens) else None

    @cached_property
    def _runs(self) -> tuple[list[_Run], list[_Run]]:
        return self._probe(None), self._probe("a")

    def _probe(self, second: str | None) -> list[_Run]:
        encoding = self._tokenizer.backend.encode("a", second)
        marks = zip(
            encoding.special_tokens_mask, encoding.sequence_ids, encoding.type_ids, strict=True
        )
        return [
            _Run([token for _, token in group] if is_special else None, token_type)
            for (is_special, _, token_type), group in groupby(
                zip(marks, encoding.ids, strict=True), lambda pair: pair[0]
            )
        ]


def truncated(texts: Sequence[Sequence[int]], room: int) -> list[Sequence[int]]:
    """The texts cut to `room` tokens in all. Of a pair, the longer one loses its end first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    shorter = min(*map(len, texts), room // 2)
    lengths = (
        (room - shorter, shorter) if len(texts[0]) > len(texts[1]) else (shorter, room - shorter)
    )
    return [text[:length] for text, length in zip(texts, lengths, strict=True)]


def placeholder_tokens(encoder_input: EncoderInput, content: bytes) -> list[int]:
    """A negative token id for each row of the encoder's output.

    The ids are a hash of `content`, so the prefix cache matches only the same image or audio.
    """
    digest = hashlib.shake_256(content).digest(8 * len(encoder_input.out_rows))
    tokens: list[int] = (np.frombuffer(digest, "<i8") | np.int64(-(2**63))).tolist()
    return tokens


def source_prompt(
    encoder_input: EncoderInput, content: bytes, start_tokens: Sequence[int]
) -> Prompt:
    """An encoder-decoder's prompt: placeholders for the source, then the reply's first tokens."""
    source = placeholder_tokens(encoder_input, content)
    return Prompt([*source, *start_tokens], [Attachment(encoder_input, 0)], len(source))
