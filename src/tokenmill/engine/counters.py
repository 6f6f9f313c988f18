"""Running totals of the engine's work. The loop writes them, and any thread may read them."""

import bisect
import itertools
from dataclasses import dataclass, field

from tokenmill.contracts.request import RequestStats

BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0, float("inf")),
)


@dataclass
class Histogram:
    """Durations in seconds, counted in the fixed buckets of `BOUNDS`."""

    counts: list[int] = field(default_factory=lambda: [0] * len(BOUNDS))
    seconds: float = 0.0

    def buckets(self) -> dict[float, int]:
        """For each bound, the number of durations up to it."""
        return dict(zip(BOUNDS, itertools.accumulate(self.counts.copy()), strict=True))


def observe(histogram: Histogram, seconds: float, count: int = 1) -> None:
    """Count a duration. It is not a method, since `Histogram` is public and only for reading."""
    histogram.counts[bisect.bisect_left(BOUNDS, seconds)] += count
    histogram.seconds += count * seconds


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

    def count_request(self, stats: RequestStats, waited: float) -> None:
        """`waited` is the seconds before the request reached the engine."""
        self.prompt_tokens += stats.prompt_tokens
        self.cached_tokens += stats.cached_tokens
        self.completion_tokens += stats.completion_tokens
        self.forced_tokens += stats.forced_tokens
        self.finished_requests += 1
        observe(self.request_time, waited + stats.total_seconds)
        self.last_request = stats
