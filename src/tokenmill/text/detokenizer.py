"""Turns tokens into text one at a time. The pieces join into what decoding them all gives."""

from collections.abc import Container

from tokenmill.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class Detokenizer:
    """Decodes a short window: the last settled tokens as context, then the unsettled ones."""

    def __init__(
        self, tokenizer: Tokenizer, continues_text: bool = False, visible: Container[int] = ()
    ) -> None:
        """Control tokens have no text, unless they are `visible`."""
        self._tokenizer = tokenizer
        self._visible = visible
        self._settle(tokenizer.anchor if continues_text else [])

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
            return piece
        piece = text[self._sent :]
        self._settle(self._unsettled)
        return piece

    def finish(self) -> str:
        return self._tokenizer.decode(self._context + self._unsettled)[self._sent :]

    def _settle(self, context: list[int]) -> None:
        self._context = context
        self._unsettled: list[int] = []
        self._sent = len(self._tokenizer.decode(context))
