"""Turns tokens into text one at a time. The pieces join into what decoding them all gives."""

import json
from collections.abc import Container
from weakref import WeakKeyDictionary

from tokenmill.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
# A character has at most so many bytes, and so lies within so many tokens.
_CHARACTER_TOKENS = 4
# For each tokenizer, a cache of each token's text. None if that depends on the token's neighbours.
_KNOWN_TEXTS: WeakKeyDictionary[Tokenizer, dict[int, str] | None] = WeakKeyDictionary()


class Detokenizer:
    """Decodes a short window: the last settled tokens as context, then the unsettled ones."""

    def __init__(
        self, tokenizer: Tokenizer, continues_text: bool = False, visible: Container[int] = ()
    ) -> None:
        """Control tokens have no text, unless they are `visible`."""
        self._tokenizer = tokenizer
        self._visible = visible
        self._context: list[int] = []
        self._unsettled: list[int] = []
        self._sent: int | None = 0
        """How much of the window's text is out. None stands for all of the context's."""
        if tokenizer not in _KNOWN_TEXTS:
            _KNOWN_TEXTS[tokenizer] = {} if _ignores_context(tokenizer) else None
        self._known_texts = _KNOWN_TEXTS[tokenizer]
        if continues_text:
            self._settle(tokenizer.anchor)

    def add(self, token: int) -> str:
        known = self._known_texts if self._context and not self._unsettled else None
        if known is not None and (piece := known.get(token)) is not None:
            self._context, self._sent = [token], None
            return piece
        if token in self._visible:
            piece = self.finish() + self._tokenizer.control_tokens[token].content
            self._settle(self._tokenizer.anchor)
            return str(piece)
        if self._tokenizer.is_silent(token):
            return ""
        self._unsettled.append(token)
        # One bad byte turns a whole run of fallback bytes into replacements, so wait for its end.
        if self._tokenizer.is_fallback_byte(token):
            return ""
        text, sent = self._tokenizer.decode(self._context + self._unsettled), self._sent_length()
        if text.endswith(_REPLACEMENT):
            # The last character may still be completed.
            piece = text[sent:-1]
            self._sent = sent + len(piece)
            if len(self._unsettled) > 2 * _CHARACTER_TOKENS:
                self._keep_last_character()
            return piece
        piece = text[sent:]
        if known is not None and sent:
            known[token] = piece
        self._settle(self._unsettled)
        return piece

    def finish(self) -> str:
        return self._tokenizer.decode(self._context + self._unsettled)[self._sent_length() :]

    def _sent_length(self) -> int:
        return len(self._tokenizer.decode(self._context)) if self._sent is None else self._sent

    def _keep_last_character(self) -> None:
        """Shorten the window, which would grow while token after token ends in mid-character."""
        self._context, self._unsettled = [], self._unsettled[-_CHARACTER_TOKENS:]
        self._sent = len(self._tokenizer.decode(self._unsettled)) - 1

    def _settle(self, context: list[int]) -> None:
        self._context, self._unsettled, self._sent = context, [], None


def _ignores_context(tokenizer: Tokenizer) -> bool:
    """Whether a token of whole characters has the same text everywhere but at a text's start."""
    if (decoder := tokenizer.backend.decoder) is None:
        return False
    state = json.loads(decoder.__getstate__())
    is_joined = False
    for step in state.get("decoders", [state]):
        if step["type"] in ("ByteLevel", "Fuse"):
            is_joined = True
        elif step["type"] == "Strip":
            if step["start"] > 1 or step["stop"]:
                return False
        elif is_joined or step["type"] not in ("Replace", "ByteFallback", "Metaspace"):
            return False
    return True
