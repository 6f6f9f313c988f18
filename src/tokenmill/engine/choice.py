"""One choice of a request: how its rows are sampled, and what becomes of their tokens."""

from collections import Counter
from collections.abc import Sequence as Items
from functools import cached_property

from tokenmill.contracts.constraint import Constraint, Mask, allows
from tokenmill.contracts.errors import ConstraintError, GenerationError
from tokenmill.contracts.options import SamplingOptions
from tokenmill.contracts.request import Delta, EngineRequest, FinishReason, TokenLogprob
from tokenmill.contracts.sampling import INVALID_LOGITS, NOTHING_ALLOWED, Records, pack_row_params
from tokenmill.engine.encoder import AttachedRows
from tokenmill.engine.logits_processors import LogitsProcessors, RequestProcessors
from tokenmill.engine.reply import Reply
from tokenmill.engine.thinking_budget import ThoughtCounter
from tokenmill.scheduler.draft_tree import DraftNode, confirmed_nodes
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import Work
from tokenmill.text.tokenizer import Tokenizer

RowSampling = tuple[bytes, Records | None, Mask | None]
"""A row's record of `ROW_PARAMS`, its logit adjustments and its grammar's mask."""
ScoredRow = Items[tuple[int, float]]
"""The chosen token and then the likeliest ones, each with its log probability."""

_SEED_STRIDE = 0xD1B54A32D192ED03


class Choice:
    def __init__(
        self,
        request: EngineRequest,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        window: int,
        processors: RequestProcessors,
    ) -> None:
        params = self._params = request.sampling
        self.request_id = request.id
        self.index = index
        self.sequence = sequence
        self.prompt = request.prompts[index // request.n]
        self.adapter = request.adapter
        self.attached: AttachedRows | None = None
        """Shared with the other choices of its prompt."""
        self.prompt_length = len(sequence.tokens)
        self.generated = 0
        self.forced_tokens = 0
        self.reasoning_tokens = 0
        self.has_ended = False
        self.last_token_time: float | None = None
        self.prompt_logprobs: list[TokenLogprob] = []
        """Filled by the first choice of a prompt, and shared with the others."""

        room = window + self.prompt.source_length - self.prompt_length
        self._max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        sequence.max_length = self.prompt_length + self._max_tokens
        self._seed = (params.seed + index % request.n * _SEED_STRIDE) % 2**64
        self._request_processors = processors
        self._filters = _filters(params.options)
        self._typical_p = _typical_p(params.options)
        self._first_timestamp = request.form.first_timestamp
        self._reply = Reply(request, tokenizer)
        self._plain_row: tuple[float, ...] | None = None
        """The row parameters after seed and position, cached once all later rows share them."""
        self._grammar = request.form.grammar
        self._mask = None if self._grammar is None else self._grammar.first_mask
        budget = params.thinking_budget
        self._thoughts = None if budget is None else ThoughtCounter(budget, tokenizer)
        if self._thoughts is not None and self._reply.is_thinking:
            self._mask = self._thoughts.first_mask(self._mask)
        # Whether each row gives exactly one token, which only the reply's text shows.
        self._only_samples = (
            self._grammar is None and budget is None and params.top_logprobs is None
        )

    @cached_property
    def _processors(self) -> LogitsProcessors:
        return self.start_processors()

    def start_processors(self) -> LogitsProcessors:
        return self._request_processors.start(self.prompt, self._max_tokens)

    @cached_property
    def _constraint(self) -> Constraint | None:
        return None if self._grammar is None else self._grammar.start()

    def sampling_at(self, position: int) -> RowSampling:
        """How to treat the logits at `position`: score the token that follows, or choose one."""
        if self._plain_row is not None and position + 1 >= len(self.sequence.tokens):
            return pack_row_params(self._seed, position, *self._plain_row), None, None
        params = self._params
        if position + 1 < len(self.sequence.tokens):
            in_prompt = position + 1 < self.prompt_length
            alternatives = params.prompt_top_logprobs if in_prompt else params.top_logprobs
            return scoring(position, self.sequence.tokens[position + 1], alternatives or 0)
        return self._choosing(position, self._processors, self._mask)

    def draft_room(self, work: Work) -> int:
        """The greatest depth to which a draft beyond this work is of use."""
        decodes = self.generated > 0 and work.start == len(self.sequence.tokens) - 1
        return self._room - 1 if decodes else 0

    def draft_sampling(self, draft: Items[DraftNode]) -> dict[DraftNode, RowSampling]:
        """How to sample after each node of a draft, as if it and its ancestors had been sampled.

        A node after which nothing would be sampled is left out, and so are its descendants.
        """
        root = draft[0].parent
        states = {root: (self._processors, self._constraint, self._mask)}
        children_left = Counter(node.parent for node in draft)
        rows: dict[DraftNode, RowSampling] = {}
        for node in draft:
            children_left[node.parent] -= 1
            if node.parent not in states or node.token in self._params.stop_tokens:
                continue
            processors, constraint, mask = states[node.parent]
            # Copies cost time, so a node's last child advances the node's own state.
            if node.parent is root or children_left[node.parent]:
                processors = processors.copy()
                constraint = None if constraint is None else constraint.copy()
            if constraint is not None:
                mask = _mask_after(constraint, mask, node.token)
                if mask is None:
                    continue
            processors.count(node.token)
            states[node] = processors, constraint, mask
            row_params, records, mask = self._choosing(node.position, processors, mask)
            rows[node] = row_params, None if records is None else records.copy(), mask
        return rows

    def _choosing(
        self, position: int, processors: LogitsProcessors, mask: Mask | None
    ) -> RowSampling:
        params = self._params
        too_early = position + 1 - self.prompt_length < params.min_tokens
        records = processors.records(params.stop_tokens if too_early else ())
        top_logprobs = -1 if params.top_logprobs is None else params.top_logprobs
        if self._first_timestamp and position >= self.prompt_length:
            # A transcript needs only its first token's alternatives, which show silence.
            top_logprobs = min(top_logprobs, 0)
        mask = params.allowed_tokens if mask is None else mask
        counts = top_logprobs, len(records), mask is not None
        rest = -1, *self._filters, *counts, self._typical_p, self._first_timestamp
        is_settled = position + 1 == len(self.sequence.tokens) and not too_early
        if is_settled and self._only_samples and mask is None and processors.is_idle:
            self._plain_row = rest
        row_params = pack_row_params(self._seed, position, *rest)
        return row_params, records if len(records) else None, mask

    def accept_all(self, work: Work, rows: list[ScoredRow]) -> tuple[list[Delta], int]:
        """Take a work's samples. Returns the deltas, and how many draft tokens were confirmed."""
        if self._only_samples and self.generated and len(rows) == 1:
            return [self._accept_sampled(rows[0][0][0])], 0
        deltas, confirmed = [], 0
        for position, row in zip(work.outputs, rows, strict=False):
            if not self.has_ended and (delta := self._accept(position, row)) is not None:
                deltas.append(delta)
        draft_rows = dict(zip(work.draft, rows[len(work.outputs) :], strict=True))
        for node in confirmed_nodes(work.draft):
            if self.has_ended or node.position + 1 < len(self.sequence.tokens):
                break
            confirmed += 1
            if (delta := self._accept(node.position, draft_rows[node])) is not None:
                deltas.append(delta)
        return deltas, confirmed

    def _accept_sampled(self, token: int) -> Delta:
        """The short way for a later token of a choice that `_only_samples`."""
        delta, reply, params = Delta(self.index), self._reply, self._params
        if token < 0 or token in params.stop_tokens:
            checked_token(token)
            return self._end_at_stop_token(delta)
        self.sequence.tokens.append(token)
        if self._plain_row is None:
            self._processors.count(token)
        self.generated += 1
        self.reasoning_tokens += reply.add(token, delta, self.generated > params.min_tokens)
        if reply.has_met_stop:
            return self.finish("stop", delta)
        return self.finish("length", delta) if self.generated >= self._max_tokens else delta

    def _end_at_stop_token(self, delta: Delta) -> Delta:
        self.generated += 1
        # An end token that `forced_eos_tokens` puts at the length limit counts as "length".
        return self.finish("length" if self._processors.forces_end else "stop", delta)

    def _accept(self, position: int, row: ScoredRow) -> Delta | None:
        """Take the sampler's result for `position`. Returns a delta, unless nothing is new."""
        params, tokens = self._params, self.sequence.tokens
        token = checked_token(row[0][0])
        if position + 1 < self.prompt_length:
            self.prompt_logprobs.append(_logprob(row, params.prompt_top_logprobs or 0))
            return None

        delta = Delta(self.index)
        if self.generated == 0 and params.prompt_top_logprobs is not None:
            delta.prompt_logprobs = self.prompt_logprobs
        if self._max_tokens == 0:
            return self.finish("length", delta)
        if is_sampled := position + 1 == len(tokens):
            if token in params.stop_tokens:
                if params.top_logprobs is not None:
                    delta.logprobs.append(_logprob(row, params.top_logprobs))
                return self._end_at_stop_token(delta)
            self._extend([token])
        elif not self._has_unreported:  # A chained row, after which the grammar forced tokens.
            return None

        if params.top_logprobs is not None:
            delta.logprobs.append(_logprob(row, params.top_logprobs))
        self._report_next_token(delta)
        if is_sampled:
            self._close_spent_thoughts()
        if params.top_logprobs is not None:
            # Forced tokens wait for their own rows, which the next step brings together.
            return delta
        self.sequence.wants_logits_from = len(tokens) - 1
        while self._has_unreported and not self.has_ended:
            self._report_next_token(delta)
        return delta

    def finish(self, reason: FinishReason, delta: Delta) -> Delta:
        self.has_ended = True
        # Free these now: they can be large, and the request's other choices may run for long.
        for name in ("_processors", "_constraint"):
            vars(self).pop(name, None)
        self._reply.finish(reason, delta)
        return delta

    @property
    def _has_unreported(self) -> bool:
        return self.prompt_length + self.generated < len(self.sequence.tokens)

    def _close_spent_thoughts(self) -> None:
        """Force the end of the reasoning if its budget is spent.

        Call it only after a sampled token. After a forced token, a step in flight may already be
        sampling the next one.
        """
        if self._thoughts is None or self.has_ended or self._has_unreported:
            return
        if self._reply.is_thinking and (closing := self._thoughts.take_closing(self._constraint)):
            self.forced_tokens += min(len(closing), self._room)
            self._extend(closing[: self._room])

    def _extend(self, tokens: Items[int]) -> None:
        """Add tokens to the sequence, and those that the grammar then forces."""
        for token in tokens:
            self._append(token)
        if (constraint := self._constraint) is None:
            self._mask = None
            return
        while self._room and (forced := constraint.forced()):
            for token in forced[: self._room]:
                self._append(token)
                self.forced_tokens += 1
        self._mask = constraint.mask() if self._room and not constraint.is_complete else None

    @property
    def _room(self) -> int:
        return self.sequence.max_length - len(self.sequence.tokens)

    def _append(self, token: int) -> None:
        self.sequence.tokens.append(token)
        self._processors.count(token)
        if self._constraint is not None:
            self._constraint.advance(token)

    def _report_next_token(self, delta: Delta) -> None:
        token = self.sequence.tokens[self.prompt_length + self.generated]
        self.generated += 1
        was_thinking = self._reply.is_thinking
        watches_stops = self.generated > self._params.min_tokens
        self.reasoning_tokens += self._reply.add(token, delta, watches_stops)
        if was_thinking and self._thoughts is not None:
            self._thoughts.count(token)
        is_complete = self._constraint is not None and self._constraint.is_complete
        if self._reply.has_met_stop or (is_complete and not self._has_unreported):
            self.finish("stop", delta)
        elif self.generated >= self._max_tokens:
            self.finish("length", delta)


def _filters(options: SamplingOptions) -> tuple[float, float, float, int]:
    """Temperature, top-p, min-p and top-k, each with the value that is off if it is not set."""
    temperature, top_p = options.get("temperature"), options.get("top_p")
    return (
        1.0 if temperature is None else temperature,
        1.0 if top_p is None else top_p,
        options.get("min_p") or 0.0,
        options.get("top_k") or 0,
    )


def _typical_p(options: SamplingOptions) -> float:
    typical_p = options.get("typical_p") or 1.0
    return typical_p if typical_p < 1 else 0.0


def scoring(position: int, token: int, top_logprobs: int) -> RowSampling:
    """A row that gives the log probability of a known token, and samples nothing."""
    row_params = pack_row_params(0, position, token, 0, 1, 0, 0, top_logprobs, 0, False, 0, 0)
    return row_params, None, None


def _mask_after(constraint: Constraint, mask: Mask | None, token: int) -> Mask | None:
    """Advance the grammar by a token, and return the next mask.

    Returns None if the token is ruled out, or if the grammar alone decides what follows it.
    """
    if mask is None or not allows(mask, token):
        return None
    try:
        constraint.advance(token)
        return None if constraint.forced() or constraint.is_complete else constraint.mask()
    except ConstraintError:  # It is raised again if the token is really sampled.
        return None


def checked_token(token: int) -> int:
    if token == INVALID_LOGITS:
        raise GenerationError(
            "The model produced NaN or infinite logits for this request. "
            "Its weights may be damaged."
        )
    if token == NOTHING_ALLOWED:
        raise ConstraintError("The request's settings rule out every token.")
    return token


def _logprob(row: ScoredRow, alternatives: int) -> TokenLogprob:
    return TokenLogprob(*row[0], row[1 : 1 + alternatives])
