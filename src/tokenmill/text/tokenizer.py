"""A model's tokenizer."""

import json
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenmill.contracts.errors import ContextLengthError, FieldPath
from tokenmill.text.byte_level import bytes_of_symbols
from tokenmill.text.long_texts import SECTION, decode_in_sections, sections_of

# Up to here a text is counted whole, which takes a few hundredths of a second.
_HUGE_CHARACTERS = 65_536
# About twice what prose and code have, so that a prompt that fits is seldom counted twice.
_CHARACTERS_A_TOKEN = 8
_COUNTED_AT_ONCE = 8192
# Up to here a text is tokenized at once, which is faster than sections and takes about 40 MB.
_WHOLE_BYTES = 2**17
_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def repair(text: str) -> str:
    """Join surrogate pairs, and replace halves of one with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    text = repair(text)
    if len(text) <= _WHOLE_BYTES and len(text.encode()) <= _WHOLE_BYTES:
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        encodings = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)
    tokens, closing = _special_tokens(backend) if add_special_tokens else ([], [])
    shared: dict[int, int] = {}
    for section in sections_of(backend, text):
        tokens += _with_shared_ints(section.tokens, shared)
    tokens += closing
    return tokens


def _special_tokens(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before a text, and those after it."""
    probe = backend.encode("a")
    own = [index for index, is_added in enumerate(probe.special_tokens_mask) if not is_added]
    return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]


def _with_shared_ints(tokens: list[int], shared: dict[int, int]) -> list[int]:
    """An int object takes four times the memory of its place in a list."""
    return list(map(shared.setdefault, tokens, tokens))


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Short texts are tokenized together, in parallel. One that needs sections is alone."""
    batch: list[str] = []
    characters = 0
    for text in map(repair, texts):
        if batch and characters + len(text) > SECTION:
            yield batch
            batch, characters = [], 0
        batch.append(text)
        characters += len(text) + 1
    if batch:
        yield batch


@dataclass(frozen=True)
class SpelledText:
    text: str
    tokens: list[int]
    spans: NDArray[np.int32]
    """[token, (start, end)], in characters of the text. It may end early."""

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

    def plain_text_backend(self, as_text: Container[int]) -> tokenizers.Tokenizer:
        """A tokenizer that encodes the spellings of these added tokens as ordinary text.

        It shares this one's model, since a copy of that holds the GIL for up to a second.
        """
        backend = tokenizers.Tokenizer(self.backend.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if (own := getattr(self.backend, step)) is not None:
                setattr(backend, step, own)
        added = self.backend.get_added_tokens_decoder()  # These are copies.
        for id_, token in added.items():
            token.special = id_ in as_text
        backend.add_tokens([added[id_] for id_ in sorted(added)])  # In order, they keep their ids.
        backend.encode_special_tokens = True
        return backend

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return encode_with(self.backend, text, add_special_tokens)

    def encode_all(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Encode several texts without special tokens, a few ahead of those that are taken."""
        shared: dict[int, int] = {}
        for batch in _batches(texts):
            if len(batch[0]) > SECTION:
                yield self.encode(batch[0], add_special_tokens=False)
                continue
            for encoding in self.backend.encode_batch_fast(batch, add_special_tokens=False):
                yield _with_shared_ints(encoding.ids, shared)

    def spell(self, text: str, most_spans: int | None = None) -> SpelledText:
        """The tokens without special ones, and the places of all, or of the first `most_spans`."""
        text = repair(text)
        tokens: list[int] = []
        spans = []
        shared: dict[int, int] = {}
        for section in sections_of(self.backend, text):
            if most_spans is None or len(tokens) <= most_spans:
                spans.append(np.array(section.spans, np.int32).reshape(-1, 2))
            tokens += _with_shared_ints(section.tokens, shared)
        return SpelledText(text, tokens, np.concatenate(spans))

    def refuse_huge(
        self, text: str, window: int, path: str | FieldPath, remedy: str | None = None
    ) -> None:
        """Raise if just the start of a very long text fills the window twice.

        A prompt that is less far over gets its exact count, by which clients shorten it.
        """
        if len(text) <= max(_HUGE_CHARACTERS, _CHARACTERS_A_TOKEN * window):
            return
        count = 0
        for end in range(_COUNTED_AT_ONCE, len(text), _COUNTED_AT_ONCE):
            # A cut adds a token or two, which the factor more than makes up for.
            count += len(self.encode(text[end - _COUNTED_AT_ONCE : end], add_special_tokens=False))
            if count > 2 * window:
                path = (path,) if isinstance(path, str) else path
                raise ContextLengthError(count, window, path, at_least=True, remedy=remedy)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        decode = partial(self.backend.decode, skip_special_tokens=skip_special_tokens)
        if len(tokens) <= SECTION:
            return str(decode(list(tokens)))
        return decode_in_sections(decode, list(tokens), self.is_fallback_byte)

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
        if self._is_byte_level and (spelled := bytes_of_symbols(piece)) is not None:
            return spelled
        return self.decode([*self.anchor, token])[len(self.decode(self.anchor)) :].encode()

    @cached_property
    def anchor(self) -> list[int]:
        """Tokens to decode ahead of others, so that those do not count as a text's start."""
        return self.encode("a", add_special_tokens=False)
