"""Tokenizes and decodes long texts in sections, with the result of doing it whole.

The tokenizers library takes about 330 bytes for each character of the text that it is given.
Sections overlap, and two are joined only at a place around which they have the same tokens.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import tokenizers

Span = tuple[int, int]

# These count characters.
SECTION = 32_768
_OVERLAP = 2048
_LONGEST_WORD = 131_072
"""A longer word or run of white space is cut, although its far end could change its tokens."""
_STARTS_TRIED = 64

# These count tokens.
_DECODED_SECTION = 16_384
_DECODED_CONTEXT = 8


class Section:
    """The tokens of a stretch of a text. Those from `first` up to `last` are its own."""

    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        (self._encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
        self._ids: list[int] = self._encoding.ids
        self._offsets: list[Span] = self._encoding.offsets
        self.first, self.last = 0, len(self._ids)

    @property
    def tokens(self) -> list[int]:
        return self._ids[self.first : self.last]

    @property
    def spans(self) -> list[Span]:
        own = self._offsets[self.first : self.last]
        return [(self.start + start, self.start + end) for start, end in own]

    def index_at(self, place: int) -> int:
        """The index of the first token that starts at or after a character of the whole text."""
        return bisect_left(self._offsets, place - self.start, key=lambda span: span[0])

    def token_start(self, place: int) -> int:
        """Where that token starts. Without one, the section's end."""
        index = self.index_at(place)
        return self.start + self._offsets[index][0] if index < len(self._ids) else self.end

    def around(self, joint: int) -> tuple[list[int], list[int]]:
        """The tokens just before a character, and those from it on."""
        before, at, after = map(self.index_at, _surroundings(joint))
        return self._ids[before:at], self._ids[at:after]

    def has_whole_word_at(self, joint: int) -> bool:
        words = {self._encoding.token_to_word(self.index_at(one)) for one in _surroundings(joint)}
        return len(words - {None}) == 3


def _surroundings(joint: int) -> tuple[int, int, int]:
    return joint - _OVERLAP // 4, joint, joint + _OVERLAP // 4


def sections_of(backend: tokenizers.Tokenizer, text: str) -> Iterator[Section]:
    """Their own tokens are together the text's, without special ones. Each is made on demand."""
    section = Section(backend, text, 0, SECTION)
    while section.end < len(text):
        joint = section.end - _OVERLAP // 2
        if (following := _following(backend, text, section, joint)) is None:
            first, length = section.first, section.end - section.start
            section = Section(backend, text, section.start, section.start + 2 * length)
            section.first = first
            continue
        section.last, following.first = section.index_at(joint), following.index_at(joint)
        yield section
        section = following
    yield section


def _following(
    backend: tokenizers.Tokenizer, text: str, section: Section, joint: int
) -> Section | None:
    """The section that takes over at `joint`, or None if this one has to be longer."""
    if section.end - section.start < _LONGEST_WORD:
        # BPE's tokens are right if each pair of neighbours is. Other models weigh a whole word.
        is_local = isinstance(backend.model, tokenizers.models.BPE)
        if not (is_local or section.has_whole_word_at(joint)):
            return None
        if text[_surroundings(joint)[-1] : section.end].isspace():
            return None  # Pre-tokenizers split white space by what comes after it.
    expected, earliest = section.around(joint), section.end - _OVERLAP
    aligned = min(section.token_start(earliest), earliest + _OVERLAP // 8)
    # In a run of one character, the tokens depend on where the section starts.
    for start in range(aligned, aligned - _STARTS_TRIED, -1):
        if Section(backend, text, start, section.end).around(joint) == expected:
            following = Section(backend, text, start, start + SECTION)
            return following if following.around(joint) == expected else None
    return None


def decode_in_sections(
    decode: Callable[[Sequence[int]], str],
    tokens: Sequence[int],
    is_fallback_byte: Callable[[int], bool],
) -> str:
    """Each section is decoded after a few earlier tokens, since those may change its start."""

    def lead_of(cut: int) -> str:
        return decode(tokens[cut - _DECODED_CONTEXT : cut])

    def is_clean(cut: int) -> bool:
        if is_fallback_byte(tokens[cut - 1]):  # A run of them is valid or not as a whole.
            return False
        both = decode(tokens[cut - _DECODED_CONTEXT : cut + _DECODED_CONTEXT])
        return bool(lead := lead_of(cut)) and both.startswith(lead)

    texts, start, skipped = [], 0, 0
    for place in range(_DECODED_SECTION, len(tokens) - _DECODED_CONTEXT, _DECODED_SECTION):
        if cut := next(filter(is_clean, range(place, place + _DECODED_CONTEXT)), None):
            texts.append(decode(tokens[start:cut])[skipped:])
            start, skipped = cut - _DECODED_CONTEXT, len(lead_of(cut))
    return "".join([*texts, decode(tokens[start:])[skipped:]])
