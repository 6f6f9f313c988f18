"""A model's tokenizer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import tokenizers

from tokenmill.contracts.errors import ContextLengthError
from tokenmill.text.byte_level import BYTE_OF_SYMBOL

# Up to here a text is counted whole, which takes well under a second.
_HUGE_CHARACTERS = 500_000
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def repair(text: str) -> str:
    """Join surrogate pairs, and replace halves of one with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call lets other threads run meanwhile.
    encodings = backend.encode_batch_fast([repair(text)], add_special_tokens=add_special_tokens)
    return list(encodings[0].ids)


Span = tuple[int, int]


@dataclass(frozen=True)
class SpelledText:
    text: str
    tokens: list[int]
    spans: list[Span]
    """The start and the end of each token in the text, in characters."""

    def cut(self, count: int | None) -> "SpelledText":
        """The text of the first `count` tokens. None keeps all."""
        if count is None or count >= len(self.tokens):
            return self
        return SpelledText(
            self.text[: self.spans[count][0]], self.tokens[:count], self.spans[:count]
        )


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.control_tokens = {id_: token for id_, token in self._added.items() if token.special}
        self.control_ids = {token.content: id_ for id_, token in self.control_tokens.items()}
        decoder = backend.decoder
        steps = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self._is_byte_level = '"ByteLevel"' in steps
        self._has_byte_fallback = '"ByteFallback"' in steps

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return encode_with(self.backend, text, add_special_tokens)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode several texts in parallel, without special tokens."""
        encodings = self.backend.encode_batch_fast(
            list(map(repair, texts)), add_special_tokens=False
        )
        return [encoding.ids for encoding in encodings]

    def spell_all(self, texts: Sequence[str]) -> list[SpelledText]:
        """As `encode_all`, with the place of each token."""
        texts = list(map(repair, texts))
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        pairs = zip(texts, encodings, strict=True)
        return [SpelledText(text, encoding.ids, encoding.offsets) for text, encoding in pairs]

    def refuse_huge(self, text: str, window: int, field: str) -> None:
        """Raise if just the start of a very long text overflows the window."""
        length = _HUGE_CHARACTERS
        while 2 * length < len(text):
            if (count := len(self.encode(text[:length]))) > window:
                raise ContextLengthError(count, window, (field,), at_least=True)
            length *= 2

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=skip_special_tokens))

    def has(self, token: int) -> bool:
        return 0 <= token < 2**32 and self.backend.id_to_token(token) is not None

    def is_silent(self, token: int) -> bool:
        """Whether the token has no text: a control token, or padding of the vocabulary."""
        return token in self.control_tokens or not self.has(token)

    def is_fallback_byte(self, token: int) -> bool:
        if not self._has_byte_fallback:
            return False
        return _BYTE_TOKEN.fullmatch(self.backend.id_to_token(token) or "") is not None

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for in the middle of a text. It may be part of a character."""
        piece: str = self.backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self.is_fallback_byte(token):
            return bytes.fromhex(piece[3:5])
        if self._is_byte_level and all(symbol in BYTE_OF_SYMBOL for symbol in piece):
            return bytes(BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return self.decode([*self.anchor, token])[len(self.decode(self.anchor)) :].encode()

    @cached_property
    def anchor(self) -> list[int]:
        """Tokens to decode ahead of others, so that those do not count as a text's start."""
        return self.encode("a", add_special_tokens=False)
