"""Tokenizes and decodes long texts in sections, with the result of doing it whole.

The tokenizers library takes about 330 bytes for each character of the text that it is given.
Sections overlap, and two are joined only at a place where they agree. BPE's tokens are right if
each pair of neighbours is, so its sections may be joined within a word. Other models weigh a whole
word, so theirs are joined where one starts.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import tokenizers

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError

Span = tuple[int, int]

# These count characters.
SECTION = 32_768
_CONTEXT = 1024
"""How much each of two sections sees beyond their joint."""
_STARTS_TRIED = 64

# These count tokens.
_DECODED_SECTION = 16_384
_DECODED_CONTEXT = 8

_SPACES = re.compile(r"\s+")
_DIGITS = re.compile(r"\d+")


class Section:
    """The tokens of a stretch of a text. Those that start from `first` up to `last` are its own."""

    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        (self._encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
        self._ids: list[int] = self._encoding.ids
        self._offsets: list[Span] = self._encoding.offsets
        self.first, self.last = start, self.end + 1

    @property
    def tokens(self) -> list[int]:
        return self._ids[self._between(self.first, self.last)]

    @property
    def spans(self) -> list[Span]:
        own = self._offsets[self._between(self.first, self.last)]
        return [(self.start + start, self.start + end) for start, end in own]

    def token_start(self, place: int) -> int:
        """Where the first token at or after a character starts. Without one, the section's end."""
        index = self._index_at(place)
        return self.start + self._offsets[index][0] if index < len(self._ids) else self.end

    def around(self, joint: int) -> list[tuple[int, int]]:
        """The tokens near a character, and their starts, by which alone those of a run differ."""
        near = self._between(joint - _CONTEXT // 2, joint + _CONTEXT // 2)
        starts = (self.start + start for start, _ in self._offsets[near])
        return list(zip(self._ids[near], starts, strict=True))

    def last_word_start(self, place: int) -> int | None:
        """The last character up to `place` with which a word starts, and no earlier word ends."""
        word_of = self._encoding.token_to_word
        for index in reversed(range(1, self._index_at(place + 1))):
            start, earlier_start = self._offsets[index][0], self._offsets[index - 1][0]
            if word_of(index) != word_of(index - 1) and earlier_start < start:
                return self.start + start
        return None

    def has_true_places_at(self, text: str, place: int) -> bool:
        """BPE may drop a character that it lacks, and then puts the rest of that word too early."""
        word = self._encoding.token_to_word(self._index_at(place))
        if word is None or (span := self._encoding.word_to_chars(word)) is None:
            return False
        word_end = self.start + span[1]
        return not text[word_end : self.token_start(word_end)].strip()

    def _between(self, start: int, end: int) -> slice:
        return slice(self._index_at(start), self._index_at(end))

    def _index_at(self, place: int) -> int:
        """The index of the first token that starts at or after a character of the whole text."""
        return bisect_left(self._offsets, place - self.start, key=lambda span: span[0])


def sections_of(backend: tokenizers.Tokenizer, text: str) -> Iterator[Section]:
    """Their own tokens are together the text's, without special ones. Each is made on demand."""
    section = _section(backend, text, 0, SECTION)
    while section.end < len(text):
        if (following := _following(backend, text, section)) is not None:
            section.last = following.first
            yield section
            section = following
            continue
        start, first, length = section.start, section.first, section.end - section.start
        del section  # It may be large.
        if length >= _longest_section():
            raise _unbroken(first)
        section = _section(backend, text, start, min(2 * length, _longest_section()))
        section.first = first
    yield section


def _longest_section() -> int:
    return limits.MAX_UNBROKEN_CHARACTERS + 4 * _CONTEXT


def _section(backend: tokenizers.Tokenizer, text: str, start: int, length: int) -> Section:
    """A section of at least this length, which ends in no run that is split by its far end."""
    end = start + length
    # Pre-tokenizers split white space by what comes after it, and some count digits from the right.
    reach = end + limits.MAX_UNBROKEN_CHARACTERS
    run = _SPACES.match(text, end - 1, reach)
    if run is None and _DIGITS.match(text, end - 1, end) and _looks_ahead(backend):
        run = _DIGITS.match(text, end - 1, reach)
    if run is not None and run.end() == reach:
        raise _unbroken(end)
    # The margin has room for an added token, which may take in the white space before it.
    return Section(backend, text, start, end if run is None else run.end() + _CONTEXT // 4)


def _looks_ahead(backend: tokenizers.Tokenizer) -> bool:
    return backend.pre_tokenizer is not None and b"(?=" in backend.pre_tokenizer.__getstate__()


def _following(backend: tokenizers.Tokenizer, text: str, section: Section) -> Section | None:
    """The section that takes over near this one's end, or None if this one has to be longer."""
    latest = section.end - _CONTEXT
    is_bpe = isinstance(backend.model, tokenizers.models.BPE)
    may_cut_word = is_bpe and section.has_true_places_at(text, latest)
    joint = latest if may_cut_word else section.last_word_start(latest)
    if joint is None or joint <= section.first:
        return None
    expected = section.around(joint)

    def agrees(other: Section) -> bool:
        if may_cut_word:
            return bool(expected) and other.around(joint) == expected
        return other.last_word_start(joint) == joint

    earliest = max(0, joint - _CONTEXT)
    aligned = min(section.token_start(earliest), earliest + _CONTEXT // 4)
    # In a run of one character, the tokens depend on where the section starts.
    for start in range(aligned, max(-1, aligned - _STARTS_TRIED), -1):
        if agrees(Section(backend, text, start, joint + _CONTEXT)):
            following = _section(backend, text, start, SECTION)
            following.first = joint
            return following if agrees(following) else None
    return None


def _unbroken(place: int) -> BadRequestError:
    return BadRequestError(
        f"A text has a single word, number or run of white space of more than "
        f"{limits.MAX_UNBROKEN_CHARACTERS} characters, near character {place}. This model's "
        "tokenizer would have to take it in one piece. Shorten it, or break it up."
    )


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
