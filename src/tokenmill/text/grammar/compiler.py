"""Compiles grammars for one model's vocabulary, and keeps the recent ones."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from tokenmill.contracts.constraint import Constraint, Grammar
from tokenmill.contracts.errors import BadRequestError, ConstraintError
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.grammar.library import LIMITS, explain, run_compiler
from tokenmill.text.grammar.matcher import CompiledStage, Matcher
from tokenmill.text.grammar.vocabulary import index_vocabulary
from tokenmill.text.tokenizer import Tokenizer

KEPT_GRAMMAR_BYTES = 32_000_000
# Estimates from grammars of many tools.
_BYTES_A_GRAMMAR = 250_000
_BYTES_A_CHARACTER = 60


@dataclass(frozen=True)
class Stage:
    """A Lark source, and the stages of which one must follow it."""

    source: str
    then: Sequence["Stage"] = ()


class _Grammar:
    def __init__(self, stages: Sequence[CompiledStage], vocabulary_size: int) -> None:
        self._stages = stages
        self._vocabulary_size = vocabulary_size
        self.first_mask = self.start().mask()

    def start(self) -> Constraint:
        return Matcher(self._stages, self._vocabulary_size)


class GrammarCompiler:
    """A thread-safe compiler. It indexes the vocabulary on first use, which takes a while."""

    def __init__(
        self, tokenizer: Tokenizer, end_tokens: Iterable[int], vocabulary_size: int
    ) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = sorted(end_tokens)
        self._vocabulary_size = vocabulary_size
        self._kept: OrderedDict[str, LLMatcher] = OrderedDict()
        self._kept_lock = threading.Lock()
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    def lark(self) -> Lark:
        controls = self._tokenizer.control_ids.items()
        return Lark({text: token for text, token in controls if token < self._vocabulary_size})

    def compile(self, stages: Sequence[Stage], field: str) -> Grammar:
        try:
            return _Grammar(self._compile_stages(stages), self._vocabulary_size)
        except ConstraintError as error:
            raise BadRequestError.at(field, f" cannot be enforced: {error}") from None

    def _compile_stages(self, stages: Sequence[Stage]) -> list[CompiledStage]:
        return [
            CompiledStage(self._matcher(stage.source), self._compile_stages(stage.then))
            for stage in stages
        ]

    def _matcher(self, source: str) -> LLMatcher:
        """The compiled source, from an LRU cache that keeps its latest entry however large."""
        matcher = self._kept.get(source) or self._compile_source(source)
        with self._kept_lock:
            self._kept[source] = matcher
            self._kept.move_to_end(source)
            while len(self._kept) > 1 and sum(map(_size, self._kept)) > KEPT_GRAMMAR_BYTES:
                self._kept.popitem(last=False)
        return matcher

    def _compile_source(self, source: str) -> LLMatcher:
        index = self.index()

        def compile() -> LLMatcher:
            matcher = LLMatcher(index, source, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # Builds the lexer's first states, which copies then have.
            return matcher

        matcher = run_compiler(compile)
        if matcher.is_error():
            raise ConstraintError(explain(matcher.get_error()))
        return matcher

    def index(self) -> LLTokenizer:
        with self._lock:
            if self._index is None:
                self._index = index_vocabulary(
                    self._tokenizer, self._end_tokens, self._vocabulary_size
                )
            return self._index


def _size(source: str) -> int:
    return _BYTES_A_GRAMMAR + _BYTES_A_CHARACTER * len(source)
