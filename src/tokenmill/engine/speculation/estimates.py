"""Running estimates of what a draft costs, and of how often it is right."""

import math

_LEVELS = 20
_RATE_STEP = 0.04
_COST_STEP = 0.25
# One step that a neighbour has held up says little.
_LARGEST_SURPRISE = 0.4
# Until steps of several sizes are seen, so many rows' arithmetic is taken to match the reading.
_USUAL_KNEE = 4


class StepCost:
    """A step reads the weights once and computes each row, and the two partly overlap."""

    def __init__(self) -> None:
        self._reading = 0.0
        self._each_row = 0.0

    def seconds(self, rows: int) -> float:
        return math.hypot(self._reading, self._each_row * rows)

    def observe(self, rows: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        if self._each_row == 0:
            self._each_row = seconds / math.hypot(_USUAL_KNEE, rows)
            self._reading = _USUAL_KNEE * self._each_row
        expected = self.seconds(rows)
        surprise = min(math.log(seconds / expected), _LARGEST_SURPRISE)
        # Each part takes the blame by its share.
        share = (self._each_row * rows / expected) ** 2
        self._each_row *= math.exp(_COST_STEP * surprise * share)
        self._reading *= math.exp(_COST_STEP * surprise * (1 - share))


class Acceptance:
    """For each level of confidence, how often guesses have it and how often they are right."""

    def __init__(self) -> None:
        self._rates = [(level + 0.5) / _LEVELS for level in range(_LEVELS)]
        self._shares = [1 / _LEVELS] * _LEVELS

    def chance(self, confidence: float) -> float:
        return self._rates[_level(confidence)]

    def mean_excess(self, threshold: float) -> float:
        """By how much a guess's chance passes the threshold, counting 0 where it does not."""
        levels = zip(self._rates, self._shares, strict=True)
        return sum(share * (rate - threshold) for rate, share in levels if rate > threshold)

    def observe(self, confidence: float, is_right: bool) -> None:
        level = _level(confidence)
        self._rates[level] += _RATE_STEP * (is_right - self._rates[level])
        self._shares = [share * (1 - _RATE_STEP) for share in self._shares]
        self._shares[level] += _RATE_STEP


def _level(confidence: float) -> int:
    return min(int(confidence * _LEVELS), _LEVELS - 1)
