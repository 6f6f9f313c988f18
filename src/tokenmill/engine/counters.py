"""Running totals of the engine's work. The loop writes them, and any thread may read them."""

from dataclasses import dataclass, field

from tokenmill.contracts.request import RequestStats
from tokenmill.engine.histogram import Histogram, observe


@dataclass
class Counters:
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    forced_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    restored_pages: int = 0
    finished_requests: int = 0
    to_first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    request_time: Histogram = field(default_factory=Histogram)
    last_request: RequestStats | None = None
    decode_steps: dict[int, tuple[int, float]] = field(default_factory=dict)
    """For each batch size, the number of steps that only decoded, and their seconds."""

    def count_step(self, prefill_rows: int, decode_rows: int, seconds: float) -> None:
        decode_share = decode_rows / (prefill_rows + decode_rows)
        self.prefill_tokens += prefill_rows
        self.decode_tokens += decode_rows
        self.prefill_seconds += seconds * (1 - decode_share)
        self.decode_seconds += seconds * decode_share
        if prefill_rows == 0:
            steps, total = self.decode_steps.get(decode_rows, (0, 0.0))
            self.decode_steps[decode_rows] = (steps + 1, total + seconds)

    def count_draft(self, drafted: int, accepted: int) -> None:
        self.drafted_tokens += drafted
        self.accepted_tokens += accepted
        self.decode_tokens += accepted

    def count_request(self, stats: RequestStats) -> None:
        self.prompt_tokens += stats.prompt_tokens
        self.cached_tokens += stats.cached_tokens
        self.completion_tokens += stats.completion_tokens
        self.forced_tokens += stats.forced_tokens
        self.finished_requests += 1
        seconds = stats.queue_seconds + stats.prefill_seconds + stats.decode_seconds
        observe(self.request_time, seconds)
        self.last_request = stats
