"""Follows a reply through the stages of a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from llguidance import LLMatcher

from tokenmill.contracts.constraint import Mask
from tokenmill.contracts.errors import ConstraintError
from tokenmill.text.grammar.library import explain


@dataclass(frozen=True)
class CompiledStage:
    matcher: LLMatcher
    then: Sequence["CompiledStage"]

    def fresh(self) -> "CompiledStage":
        return CompiledStage(self.matcher.deep_copy(), self.then)


class Matcher:
    """One reply's state in a grammar. A token is allowed if any open stage allows it.

    The first stage that ends and has successors closes the others.

    Stages are separate grammars because llguidance's lexer is greedy: within one grammar, free
    text would swallow whatever should follow it or compete with it.
    """

    def __init__(self, stages: Sequence[CompiledStage], vocabulary_size: int) -> None:
        self._open = [stage.fresh() for stage in stages]
        self._vocabulary_size = vocabulary_size

    @property
    def is_complete(self) -> bool:
        return all(stage.matcher.is_stopped() for stage in self._open)

    def mask(self) -> Mask:
        words = -(-self._vocabulary_size // 32)
        masks = [np.frombuffer(s.matcher.compute_bitmask(), np.uint32, words) for s in self._open]
        self._check()
        return reduce(np.bitwise_or, masks)

    def advance(self, token: int) -> None:
        if len(self._open) > 1:
            self._open = [stage for stage in self._open if stage.matcher.validate_tokens([token])]
        for stage in self._open:
            stage.matcher.consume_token(token)
        self._check()
        for stage in self._open:
            if stage.then and stage.matcher.is_stopped():
                self._open = [following.fresh() for following in stage.then]
                return

    def forced(self) -> list[int]:
        if len(self._open) > 1:
            return []
        tokens = self._open[0].matcher.compute_ff_tokens()
        self._check()
        return tokens

    def copy(self) -> "Matcher":
        return Matcher(self._open, self._vocabulary_size)

    def _check(self) -> None:
        if not self._open:
            raise ConstraintError("The reply has left its grammar.")
        for stage in self._open:
            if stage.matcher.is_error():
                reason = explain(stage.matcher.get_error())
                raise ConstraintError(f"The grammar cannot be followed further: {reason}")
