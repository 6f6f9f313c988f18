"""Keeps a message that spells a control token from becoming one.

Such spellings are hidden from the chat template behind placeholders. What the template then
writes is encoded as control tokens, and what was hidden as ordinary text.
"""

import re
import secrets
from functools import cached_property
from typing import Any

import tokenizers

from tokenmill.text.tokenizer import Tokenizer, encode_with

# Unicode reserves these two for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_PLACEHOLDER = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")


class ControlTokenGuard:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spellings = {token.content for token in tokenizer.control_tokens.values()} | {_OPEN}
        self._spellings = sorted(spellings, key=lambda text: (-len(text), text))
        self._numbers = {text: number for number, text in enumerate(self._spellings)}
        self._pattern = re.compile("|".join(map(re.escape, self._spellings)))

    def hide(self, value: Any) -> Any:
        """Copy a JSON-like value, with placeholders in all its strings."""
        if isinstance(value, str):
            return self._pattern.sub(lambda m: f"{_OPEN}{self._numbers[m[0]]}{_CLOSE}", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def encode(self, rendered: str) -> list[int]:
        if _OPEN not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        backend, aliases, real_ids = self._aliased
        text = self._pattern.sub(lambda m: aliases.get(m[0], m[0]), rendered)
        text = _PLACEHOLDER.sub(lambda m: self._spellings[int(m[1])], text)
        tokens = encode_with(backend, text, add_special_tokens=False)
        return [real_ids.get(token, token) for token in tokens]

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows control tokens only under secret aliases.

        Encoding the text between them piece by piece would differ from the reference, since
        tokenizers treat the start of a text and the spaces beside a control token specially.
        """
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        secret = secrets.token_hex(16)
        controls = self._tokenizer.control_tokens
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
