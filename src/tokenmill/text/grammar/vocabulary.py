"""A model's tokens as llguidance needs them."""

from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.tokenizer import Tokenizer, encode_with

# Put ahead of a text, so that it does not count as a text's start. It merges with nothing.
_LEAD = "\x02"


def index_vocabulary(tokenizer: Tokenizer, end_tokens: Sequence[int], rows: int) -> LLTokenizer:
    if not end_tokens:
        raise BadRequestError("This model names no end token, so no grammar can end a reply.")
    try:
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer, end_tokens, rows))
        return LLTokenizer(wrapper, eos_token=list(end_tokens))
    except ValueError as error:
        raise BadRequestError(f"This model's tokenizer cannot be constrained: {error}") from None


class _Vocabulary:
    """The tokens as llguidance's `TokenizerWrapper` reads them.

    llguidance can read tokenizer.json itself, but then takes forced text for control tokens.
    """

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int], rows: int) -> None:
        # A model may have more rows than its tokenizer has tokens, or fewer.
        self.tokens = [tokenizer.token_bytes(token) for token in range(rows)]
        special = {*tokenizer.control_tokens, *end_tokens}
        self.special_token_ids = sorted(token for token in special if token < rows)
        self.eos_token_id = end_tokens[0]
        self.bos_token_id = None
        self._special = special
        self._of_byte = {piece[0]: t for t, piece in enumerate(self.tokens) if len(piece) == 1}
        self._backend = tokenizer.plain_text_backend(tokenizer.control_tokens)
        self._lead = len(self._encode(_LEAD))

    def __call__(self, data: bytes) -> list[int]:
        """The usual tokens for forced text, unless a normalizer would change it."""
        tokens = self._encode(_LEAD + data.decode())[self._lead :]
        is_usable = all(t < len(self.tokens) and t not in self._special for t in tokens)
        if is_usable and b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]

    def _encode(self, text: str) -> list[int]:
        return encode_with(self._backend, text, add_special_tokens=False)
