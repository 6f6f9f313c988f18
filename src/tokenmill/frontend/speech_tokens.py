"""Whisper's special tokens, and the grammar of its replies (arXiv:2212.04356, figure 1)."""

import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property

import numpy as np
import tokenizers

from tokenmill.contracts.constraint import Mask, mask_of
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.frontend.generation_config import read_rules
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.text.languages import NAMES
from tokenmill.text.tokenizer import Tokenizer, encode_with

# The .en models have this vocabulary. It has the tokens of languages, which they never learned.
_ENGLISH_ONLY_SIZE = 51864
# The first segment of a window starts within so many timestamps, which is one second.
_FIRST_TIMESTAMPS = 51


class SpeechTokens:
    """Text comes first in the vocabulary, then `end` and the other controls, then timestamps."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        config, origin = checkpoint.generation_config, checkpoint.generation_origin

        def find(*names: str) -> int:
            for name in names:
                token: int | None = tokenizer.backend.token_to_id(f"<|{name}|>")
                if token is not None and token < vocabulary_size - 1:
                    return token
            raise ModelLoadError(f"{origin}: the model's tokenizer lacks Whisper's <|{names[0]}|>.")

        self.vocabulary_size = vocabulary_size
        self.end, self.start = find("endoftext"), find("startoftranscript")
        self.previous, self.no_speech = find("startofprev"), find("nospeech", "nocaptions")
        self.transcribe, self.translate = find("transcribe"), find("translate")
        self.first_timestamp = find("notimestamps") + 1
        self.languages: dict[str, int] = {}
        """By code. It is empty for a model that knows only English."""
        if config.get("is_multilingual", vocabulary_size != _ENGLISH_ONLY_SIZE):
            tokens = {code: tokenizer.backend.token_to_id(f"<|{code}|>") for code in NAMES}
            self.languages = {code: token for code, token in tokens.items() if token is not None}
        biases = read_rules(config, origin, (), vocabulary_size).sequence_bias
        self._is_text = np.arange(-(-vocabulary_size // 32) * 32) < self.end
        for (token, *rest), bias in biases.items():
            if bias == -math.inf and not rest:
                self._is_text[token] = False

    def encode(self, text: str) -> list[int]:
        """Spellings of control tokens and timestamps are ordinary text here."""
        return encode_with(self._plain_backend, text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self.end])

    def mask(self, allows_text: bool, allows_end: bool, timestamps: slice) -> Mask:
        is_allowed = self._is_text & allows_text
        is_allowed[self.end] = allows_end
        is_allowed[self.first_timestamp : self.vocabulary_size][timestamps] = True
        return np.packbits(is_allowed, bitorder="little").view(np.uint32)

    @cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        return self._tokenizer.plain_text_backend(range(self.end, self.vocabulary_size))


class TranscriptGrammar:
    """A `Grammar`, and its own `Constraint`: the header, then `time text time` for each segment.

    Times never go back. After a segment's end, the reply may stop, or give the next one's start.
    """

    is_complete = False

    def __init__(self, tokens: SpeechTokens, header: Sequence[Sequence[int]]) -> None:
        """`header` has the choices for the language and then for the task, if the model has any."""
        self._tokens = tokens
        self._header = header
        self._time = -1
        self._is_in_segment = self._has_text = False
        self.first_mask = self._mask = self._opening_mask()

    def start(self) -> "TranscriptGrammar":
        return copy(self)

    copy = start

    def mask(self) -> Mask:
        return self._mask

    def forced(self) -> list[int]:
        return list(self._header[0]) if self._header and len(self._header[0]) == 1 else []

    def advance(self, token: int) -> None:
        tokens = self._tokens
        if self._header:
            self._header = self._header[1:]
            self._mask = self._opening_mask()
        elif token >= tokens.first_timestamp:
            self._time = token - tokens.first_timestamp
            self._is_in_segment, self._has_text = not self._is_in_segment, False
            times = slice(0) if self._is_in_segment else slice(self._time, None)
            self._mask = tokens.mask(self._is_in_segment, True, times)
        elif not self._has_text:
            self._has_text = True
            self._mask = tokens.mask(True, True, slice(self._time + 1, None))

    def _opening_mask(self) -> Mask:
        if self._header:
            return mask_of(self._header[0], self._tokens.vocabulary_size)
        return self._tokens.mask(False, False, slice(_FIRST_TIMESTAMPS))
