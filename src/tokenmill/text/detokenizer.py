"""Turns tokens into text one at a time. The pieces join into what decoding them all gives."""

from collections.abc import Container

from tokenmill.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
# A character has at most so many bytes, and so lies within so many tokens.
_CHARACTER_TOKENS = 4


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
        self._sent = 0
        if continues_text:
            self._settle(tokenizer.anchor)

    def add(self, token: int) -> str:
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
        text = self._tokenizer.decode(self._context + self._unsettled)
        if text.endswith(_REPLACEMENT):
            # The last character may still be completed.
            piece = text[self._sent : -1]
            self._sent += len(piece)
            if len(self._unsettled) > 2 * _CHARACTER_TOKENS:
                self._keep_last_character()
            return piece
        piece = text[self._sent :]
        self._settle(self._unsettled)
        return piece

    def finish(self) -> str:
        return self._tokenizer.decode(self._context + self._unsettled)[self._sent :]

    def _keep_last_character(self) -> None:
        """Shorten the window, which would grow while token after token ends in mid-character."""
        self._context, self._unsettled = [], self._unsettled[-_CHARACTER_TOKENS:]
        self._sent = len(self._tokenizer.decode(self._unsettled)) - 1

    def _settle(self, context: list[int]) -> None:
        self._context, self._unsettled = context, []
        self._sent = len(self._tokenizer.decode(context))
