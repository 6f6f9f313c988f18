"""Counts durations in fixed buckets, as Prometheus wants them."""

import bisect
import itertools
from dataclasses import dataclass, field

BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0, float("inf")),
)


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * len(BOUNDS))
    seconds: float = 0.0

    def buckets(self) -> dict[float, int]:
        """For each bound, the number of durations up to it."""
        return dict(zip(BOUNDS, itertools.accumulate(self.counts.copy()), strict=True))


def observe(histogram: Histogram, seconds: float) -> None:
    """No method, since users are handed histograms only to read them."""
    histogram.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
    histogram.seconds += seconds
