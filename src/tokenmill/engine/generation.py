"""A request while the engine works on it."""

import time

from tokenmill.contracts.request import Request, RequestStats
from tokenmill.engine.choice import Choice
from tokenmill.scheduler.sequence import Sequence
from tokenmill.text.tokenizer import Tokenizer


class Generation:
    def __init__(
        self, request: Request, arrived: float, root: bytes, tokenizer: Tokenizer, window: int
    ) -> None:
        self.request = request
        self.arrived = arrived
        self.started: float | None = None
        self.first_token: float | None = None
        self.choices: list[Choice] = []
        for prompt in request.prompts:
            last = len(prompt) - 1
            scores_prompt = request.sampling.prompt_top_logprobs is not None
            leader = Sequence(list(prompt), root, 0 if scores_prompt else last)
            followers = [Sequence(list(prompt), root, last, leader) for _ in range(request.n - 1)]
            first = len(self.choices)
            for index, sequence in enumerate([leader, *followers], first):
                self.choices.append(Choice(request, index, sequence, tokenizer, window))
                self.choices[index].prompt_logprobs = self.choices[first].prompt_logprobs
        self.unfinished = len(self.choices)

    def stats(self) -> RequestStats:
        now = time.monotonic()
        started = self.started or now
        first_token = self.first_token or now
        leaders = self.choices[:: self.request.n]
        return RequestStats(
            prompt_tokens=sum(choice.prompt_length for choice in leaders),
            cached_tokens=sum(choice.sequence.cached_tokens or 0 for choice in leaders),
            completion_tokens=sum(choice.generated for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
            forced_tokens=sum(choice.forced_tokens for choice in self.choices),
            first_tokens=sum(choice.generated > 0 for choice in self.choices),
            queue_seconds=started - self.arrived,
            prefill_seconds=first_token - started,
            decode_seconds=now - first_token,
        )
