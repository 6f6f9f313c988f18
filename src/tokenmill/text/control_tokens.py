"""Keeps a message that spells a control token from becoming one.

Such spellings are hidden from the chat template behind placeholders. What the template then
writes is encoded as control tokens, and what was hidden as ordinary text.

Markers are the added tokens that give a chat structure although the tokenizer does not call them
special, such as </think>. They are hidden too, except in the assistant's turns, where the model
wrote them and where templates look for them.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

import tokenizers

from tokenmill.text.tokenizer import Tokenizer, encode_with

# Unicode reserves these two for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_PLACEHOLDER = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
# A template that prints a list, or writes JSON in ASCII, escapes the two.
_ESCAPED_PLACEHOLDER = re.compile(r"\\ufdd0([0-9]+)\\ufdd1")
# With these hidden too, no message can spell a placeholder.
_RESERVED = (_OPEN, "ufdd0")
_SLICE_CHARACTERS = 65_536
_LONGEST_MATCH = 1024
_BRACKETED = re.compile(r"[<\[◁]\S+[>\]▷]")
_USUAL_MARKER = re.compile(r"<[|｜].+[|｜]>|[<\[]/?(think|tool|function)\w*[>\]]", re.IGNORECASE)


class ControlTokenGuard:
    def __init__(
        self, tokenizer: Tokenizer, templates: Collection[str], more_controls: Collection[str] = ()
    ) -> None:
        """`more_controls` are added tokens that no turn may spell, though they are not special."""
        self._tokenizer = tokenizer
        self._guarded = {
            id_: token
            for id_, token in tokenizer.backend.get_added_tokens_decoder().items()
            if token.special
            or token.content in more_controls
            or _is_marker(token.content, templates)
        }
        controls = [
            token.content
            for token in self._guarded.values()
            if token.special or token.content in more_controls
        ]
        self._spellings = [*_RESERVED, *(token.content for token in self._guarded.values())]
        self._numbers = {text: number for number, text in enumerate(self._spellings)}
        self._pattern = _any_of(self._spellings)
        self._without_markers = _any_of([*_RESERVED, *controls])
        self._controls = _any_of(controls)

    def hide(self, value: Any, keeps_markers: bool = False) -> Any:
        """Copy a JSON-like value, with placeholders in all its strings."""
        return self._hide(value, self._without_markers if keeps_markers else self._pattern)

    def hide_added(self, value: Any) -> Any:
        """Hide control tokens again after our own wording was added, whose markers must stay."""
        return self._hide(value, self._controls)

    def _hide(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return _substitute(pattern, lambda m: f"{_OPEN}{self._numbers[m[0]]}{_CLOSE}", value)
        if isinstance(value, dict):
            return {self._hide(k, pattern): self._hide(item, pattern) for k, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item, pattern) for item in value]
        return value

    def reveal(self, text: str) -> str:
        return _substitute(_PLACEHOLDER, lambda m: self._spellings[int(m[1])], _unescaped(text))

    def encode(self, rendered: str) -> list[int]:
        rendered = _unescaped(rendered)
        if _OPEN not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        backend, aliases, real_ids = self._aliased
        text = _substitute(self._pattern, lambda m: aliases.get(m[0], m[0]), rendered)
        tokens = encode_with(backend, self.reveal(text), add_special_tokens=False)
        return [real_ids.get(token, token) for token in tokens]

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows control tokens only under secret aliases.

        Encoding the text between them piece by piece would differ from the reference, since
        tokenizers treat the start of a text and the spaces beside a control token specially.
        """
        backend = self._tokenizer.plain_text_backend(self._guarded)
        secret = secrets.token_hex(16)
        controls = self._guarded
        aliases = {token.content: f"<{secret}{id_}>" for id_, token in controls.items()}
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    aliases[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in controls.values()
            ]
        )
        added = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
        real_ids = {added[aliases[token.content]]: id_ for id_, token in controls.items()}
        return backend, aliases, real_ids


def _unescaped(text: str) -> str:
    return _substitute(_ESCAPED_PLACEHOLDER, lambda m: f"{_OPEN}{m[1]}{_CLOSE}", text)


def _substitute(
    pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str], text: str
) -> str:
    """`pattern.sub` in slices, since that holds the GIL, and an object for each match."""
    if len(text) <= _SLICE_CHARACTERS:
        return pattern.sub(replacement, text)
    slices, done = [], 0
    while done < len(text):
        pieces, end = [], done + _SLICE_CHARACTERS
        for match in pattern.finditer(text, done, end + _LONGEST_MATCH):
            if match.start() >= end:
                break
            pieces += [text[done : match.start()], replacement(match)]
            done = match.end()
        slices.append("".join([*pieces, text[done:end]]))
        done = max(done, end)
    return "".join(slices)


def _is_marker(spelling: str, templates: Collection[str]) -> bool:
    """Whether an added token structures a chat. Runs of spaces or Gemma's HTML tags do not."""
    if _USUAL_MARKER.fullmatch(spelling):
        return True
    return bool(_BRACKETED.fullmatch(spelling)) and any(spelling in text for text in templates)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
