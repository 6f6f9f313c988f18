"""A request while the engine works on it."""

import time

from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import Request, RequestStats
from tokenmill.engine.attachments import AttachedRows
from tokenmill.engine.choice import Choice
from tokenmill.scheduler.sequence import Sequence
from tokenmill.text.tokenizer import Tokenizer


class Generation:
    def __init__(
        self,
        request: Request,
        arrived: float,
        root: bytes,
        tokenizer: Tokenizer,
        window: int,
        saves_state: bool,
    ) -> None:
        """With `saves_state`, the cache can go on only from where a sequence has stopped."""
        self.request = request
        self.arrived = arrived
        self.started: float | None = None
        self.first_token: float | None = None
        self.choices: list[Choice] = []
        for prompt in request.prompts:
            last, first = len(prompt.tokens) - 1, len(self.choices)
            stops = {prompt.source_length}
            if saves_state:
                stops.update(_likely_forks(prompt, tokenizer))
            attached = AttachedRows(prompt.attachments, self) if prompt.attachments else None
            for index in range(first, first + request.n):
                leader = self.choices[first].sequence if index > first else None
                scores_prompt = leader is None and request.sampling.prompt_top_logprobs is not None
                sequence = Sequence(
                    list(prompt.tokens),
                    root,
                    0 if scores_prompt else last,
                    leader,
                    tuple(sorted(stops - {0})),
                )
                sequence.barrier = None if attached is None else 0
                choice = Choice(request, index, sequence, tokenizer, window)
                self.choices.append(choice)
                choice.prompt_logprobs = self.choices[first].prompt_logprobs
                choice.attached = attached
        self.unfinished = len(self.choices)

    def stats(self) -> RequestStats:
        now = time.monotonic()
        started = self.started or now
        first_token = self.first_token or now
        leaders = self.choices[:: self.request.n]
        return RequestStats(
            prompt_tokens=sum(choice.prompt.given_length for choice in leaders),
            cached_tokens=sum(
                min(choice.sequence.cached_tokens or 0, choice.prompt.given_length)
                for choice in leaders
            ),
            completion_tokens=sum(choice.generated for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
            forced_tokens=sum(choice.forced_tokens for choice in self.choices),
            first_tokens=sum(choice.generated > 0 for choice in self.choices),
            queue_seconds=started - self.arrived,
            prefill_seconds=first_token - started,
            decode_seconds=now - first_token,
        )


def _likely_forks(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    """Other choices go on from the last token. A chat's next turn may spell this reply otherwise,
    and then goes on from the control token that opens it.
    """
    places = reversed(range(len(prompt.tokens)))
    opening = next(
        (place + 1 for place in places if prompt.tokens[place] in tokenizer.control_tokens), 0
    )
    return [opening, len(prompt.tokens) - 1]
