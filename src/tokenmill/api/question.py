"""Question answering, in which a model points at the answer within a context."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.api.loading import LoadedModel
from tokenmill.contracts.batch import F32
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.prompt import Passage
from tokenmill.contracts.request import Delta, Update
from tokenmill.text.tokenizer import repair

_LONGEST_ANSWER = 15
_OVERLAP = 128
# The others only shape a random draw, of which there is none.
_MEANINGLESS = (
    *("logprobs", "top_logprobs", "prompt_logprobs", "logit_bias", "min_tokens", "stop"),
    *("tools", "response_format", "echo", "suffix", "continue_final_message"),
)


class Question:
    """A long context is read in windows that overlap."""

    def __init__(
        self,
        model: LoadedModel,
        options: Mapping[str, Any],
        context: str,
        question: str,
        param: str,
    ) -> None:
        for name in (*_MEANINGLESS, "n"):
            if options.get(name) and (name, options[name]) != ("n", 1):
                raise BadRequestError(
                    f"{name} has no meaning for a model that answers questions.", name
                )
        self._longest = (
            options.get("max_tokens") or options.get("max_completion_tokens") or _LONGEST_ANSWER
        )
        self._context = repair(context)
        (encoding,) = model.tokenizer.backend.encode_batch(
            [self._context], add_special_tokens=False
        )
        tokens, self._offsets = encoding.ids, encoding.offsets
        asked = model.tokenizer.encode(question, add_special_tokens=False)
        if not asked or not tokens:
            last = "message" if param == "messages" else "line"
            raise BadRequestError(
                f"{param} must have a context, and then the question as its last {last}.", param
            )
        model.sampling.check_tokens([*asked, *tokens], param)
        room = model.context_window - model.framing.overhead(2) - len(asked)
        if room < model.context_window // 4:
            raise BadRequestError(
                f"The question has {len(asked)} tokens, and leaves no room for the context.", param
            )
        overlap = min(_OVERLAP, room // 2)
        self._starts = range(0, max(1, len(tokens) - overlap), room - overlap)
        self._lead = model.framing.frame([asked, [-1]])[0].index(-1)
        self._lengths = [min(room, len(tokens) - start) for start in self._starts]
        self.passages = []
        for start in self._starts:
            framed, types = model.framing.frame([asked, tokens[start : start + room]])
            self.passages.append(Passage("encoder", framed, range(len(framed)), types))

    def answered(self, update: Update) -> Update:
        """The update that generating the answer would have given."""
        if update.stats is None:
            return update
        windows = zip(update.outputs, self._starts, self._lengths, strict=True)
        _, first, last = max(self._best_span(*window) for window in windows)
        text = self._context[self._offsets[first][0] : self._offsets[last][1]].strip()
        stats = replace(update.stats, completion_tokens=last + 1 - first, first_tokens=1)
        return replace(update, deltas=[Delta(0, text, finish_reason="stop")], stats=stats)

    def _best_span(self, logits: F32, start: int, length: int) -> tuple[float, int, int]:
        """Its log probability, and its first and last token."""
        inside = logits[self._lead : self._lead + length]
        # The first row means "no answer here", and competes with the context.
        inside = inside - np.logaddexp(np.logaddexp.reduce(inside), logits[0])
        extent = np.arange(length) - np.arange(length)[:, None]
        scores = np.where(
            (extent >= 0) & (extent < self._longest), inside[:, :1] + inside[:, 1], -np.inf
        )
        first, last = divmod(int(scores.argmax()), length)
        return float(scores[first, last]), start + first, start + last
