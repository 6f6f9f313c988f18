"""Says when one choice's thoughts have spent their budget, and which tokens then close them."""

import codecs
from collections import deque
from collections.abc import Sequence

from tokenmill.contracts.constraint import Constraint, Mask, allows, mask_of
from tokenmill.contracts.request import ThinkingBudget
from tokenmill.text.tokenizer import Tokenizer


class ThoughtCounter:
    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        self._count = 0
        self._closing = budget.message + budget.delimiter
        self._latest: deque[int] = deque(maxlen=len(self._closing))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_closed = False

    def first_mask(self, mask: Mask | None) -> Mask | None:
        """The mask for the first token of thoughts that the prompt has opened."""
        token = self._closing[0]
        if self._budget.tokens or not (mask is None or allows(mask, token)):
            return mask
        return mask_of([token], self._budget.vocabulary_size)

    def count(self, token: int) -> None:
        self._count += 1
        self._latest.append(token)
        self._decoder.decode(self._tokenizer.token_bytes(token))

    def take_closing(self, constraint: Constraint | None) -> Sequence[int]:
        """The tokens that end the thoughts, once they are due and can stand here."""
        if self._has_closed or self._count < self._budget.tokens:
            return ()
        # A model that has begun the delimiter by itself needs no message.
        closing = max(self._closing, self._budget.delimiter, key=self._begun)
        begun = self._begun(closing)
        is_within_character = bool(self._decoder.getstate()[0])
        if is_within_character and not begun:
            return ()
        if constraint is not None and not _accepts(constraint.copy(), closing[begun:]):
            return ()
        self._has_closed = True
        return closing[begun:]

    def _begun(self, tokens: tuple[int, ...]) -> int:
        """How many of the tokens the thoughts already end with."""
        latest = tuple(self._latest)
        return max(n for n in range(len(latest) + 1) if latest[len(latest) - n :] == tokens[:n])


def _accepts(constraint: Constraint, tokens: Sequence[int]) -> bool:
    for token in tokens:
        if not allows(constraint.mask(), token):
            return False
        constraint.advance(token)
    return True
