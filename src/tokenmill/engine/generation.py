"""A request while the engine works on it."""

import time
from dataclasses import replace
from itertools import groupby

from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import EngineRequest, RequestStats
from tokenmill.engine.beam_search import BeamScorer, BeamSearch
from tokenmill.engine.choice import Choice
from tokenmill.engine.encoder import NO_BARRIER, AttachedRows
from tokenmill.engine.logits_processors import RequestProcessors
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.sequence import ScheduledRequest, Sequence
from tokenmill.text.tokenizer import Tokenizer


class Generation:
    def __init__(
        self,
        request: EngineRequest,
        arrived: float,
        root: bytes,
        tokenizer: Tokenizer,
        window: int,
        limits: SchedulerLimits,
    ) -> None:
        self.request = request
        self.started = min((one.started for one in request.prefills.values()), default=None)
        self.arrived = self.started or arrived
        self.first_token: float | None = None
        self.choices: list[Choice] = []
        self.searches: list[BeamSearch] = []
        """The beam searches that go on, one for each prompt."""
        priority, beams = request.priority, request.sampling.beams
        scheduled = ScheduledRequest(priority)
        processors = RequestProcessors(request.sampling)
        for number, prompt in enumerate(request.prompts):
            last, first = len(prompt.tokens) - 1, len(self.choices)
            start = Sequence(
                list(prompt.tokens),
                root,
                last,
                None,
                _snapshot_lengths(prompt, tokenizer) if limits.takes_snapshots else (),
                prompt.source_length,
                request=scheduled,
                spans=_spans(prompt) if limits.span_tokens and prompt.attachments else (),
            )
            attached = None
            if prompt.attachments or request.is_export:
                barrier = last if request.is_export else NO_BARRIER
                attached = AttachedRows(prompt, root, self, priority, last_barrier=barrier)
            if request.is_export:
                start.transfer_id = request.id
            elif (prefill := request.prefills.get(number)) is not None:
                start.transfer_id = prefill.transfer_id
                start.root, start.page_keys = prefill.page_keys[0], [*prefill.page_keys]
            start.barrier = None if attached is None else 0
            choices = [
                Choice(request, index, sequence, tokenizer, window, processors)
                for index, sequence in enumerate(_copies(start, request.n), first)
            ]
            if request.sampling.prompt_top_logprobs is not None:
                choices[0].sequence.wants_logits_from = 0
            scorers = []
            if beams is not None:
                scorers = [
                    BeamScorer(request, first, sequence, tokenizer, window, processors)
                    for sequence in _copies(start, beams.width)
                ]
                self.searches.append(BeamSearch(request.sampling, scorers, choices))
            for choice in (*choices, *scorers):
                choice.prompt_logprobs, choice.attached = choices[0].prompt_logprobs, attached
            self.choices += choices
        self.unfinished = len(self.choices)

    @property
    def scorers(self) -> list[BeamScorer]:
        return [scorer for search in self.searches for scorer in search.scorers]

    def stats(self) -> RequestStats:
        now = time.monotonic()
        started = self.started or now
        first_token = self.first_token or now
        leaders = self.choices[:: self.request.n]
        return RequestStats(
            prompt_tokens=sum(choice.prompt.given_length for choice in leaders),
            cached_tokens=sum(map(self._cached_tokens, leaders)),
            completion_tokens=sum(choice.generated for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
            forced_tokens=sum(choice.forced_tokens for choice in self.choices),
            first_tokens=sum(choice.generated > 0 for choice in self.choices),
            queue_seconds=started - self.arrived,
            prefill_seconds=first_token - started,
            decode_seconds=now - first_token,
        )

    def _cached_tokens(self, choice: Choice) -> int:
        """What a prefill worker has computed for this request does not count as cached."""
        prefill = self.request.prefills.get(choice.index // self.request.n)
        most = choice.prompt.given_length if prefill is None else prefill.cached_tokens
        return min(choice.sequence.cached_tokens or 0, most)


def _copies(start: Sequence, count: int) -> list[Sequence]:
    """The first computes the prompt, and the others wait for its pages."""
    copies: list[Sequence] = []
    for _ in range(count):
        tokens, keys, leader = [*start.tokens], [*start.page_keys], copies[0] if copies else None
        copies.append(replace(start, tokens=tokens, page_keys=keys, block_tables=[], leader=leader))
    return copies


def _spans(prompt: Prompt) -> tuple[range, ...]:
    """The runs of placeholder tokens."""
    runs = groupby(range(len(prompt.tokens)), lambda place: prompt.tokens[place] < 0)
    spans = [list(places) for is_placeholder, places in runs if is_placeholder]
    return tuple(range(places[0], places[-1] + 1) for places in spans)


def _snapshot_lengths(prompt: Prompt, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The lengths from which other sequences are likely to go on.

    Other choices go on from the last token. A chat's next turn may spell this reply otherwise, and
    then goes on from the control token that opens it.
    """
    places = reversed(range(len(prompt.tokens)))
    opening = next(
        (place + 1 for place in places if prompt.tokens[place] in tokenizer.control_tokens), 0
    )
    return tuple(sorted({opening, len(prompt.tokens) - 1} - {0}))
