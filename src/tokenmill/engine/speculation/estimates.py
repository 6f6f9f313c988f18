"""Running estimates of what a draft costs, and of how often it is right."""

import math
import operator
from functools import cache
from itertools import zip_longest

_LEVELS = 20
_RATE_STEP = 0.04
_SCALE_STEP = 0.25
# The first comparisons of a size of step count more, down to this share.
_SHAPE_STEP = 0.08
# A size of step that looked too dear is no longer tried, so the estimate drifts back by itself.
_SHAPE_DRIFT = 0.001
# Another process may slow one step, so the log of measured over expected time is capped.
_LARGEST_SURPRISE = 0.4
# The initial guess at the rows whose arithmetic takes as long as reading the weights once.
_USUAL_KNEE = 4
_OCTAVES = 12


class StepCost:
    """The seconds of a step that only decodes, by its rows.

    In a dense model the rows share one reading of the weights. With experts or recurrent state each
    brings reading of its own. So the curve's shape is measured for each doubling, apart from its
    scale, which changes with the length of the context and with the machine's load. The shape is
    learned from the ratios of successive steps, in which the scale cancels.
    """

    def __init__(self) -> None:
        self._scale = 0.0
        # For each doubling of the rows, the logarithm of a factor on the usual curve's rise.
        self._shape = [0.0] * _OCTAVES
        self._comparisons = [0.0] * _OCTAVES
        self._last_step = 0, 0.0

    def seconds(self, rows: int) -> float:
        """It is 0 until a step has been observed."""
        shape = sum(map(operator.mul, _octaves(rows), self._shape))
        return self._scale * math.hypot(_USUAL_KNEE, rows) * math.exp(shape)

    def observe(self, rows: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        if self._scale == 0:
            self._scale = seconds / math.hypot(_USUAL_KNEE, rows)
        elif rows != self._last_step[0]:
            self._compare(rows, seconds, *self._last_step)
        self._last_step = rows, seconds
        surprise = math.log(seconds / self.seconds(rows))
        self._scale *= math.exp(_SCALE_STEP * min(surprise, _LARGEST_SURPRISE))
        self._shape = [own * (1 - _SHAPE_DRIFT) for own in self._shape]

    def _compare(self, rows: int, seconds: float, last_rows: int, last_seconds: float) -> None:
        expected_ratio = self.seconds(rows) / self.seconds(last_rows)
        surprise = math.log(seconds / last_seconds / expected_ratio)
        surprise = max(-_LARGEST_SURPRISE, min(surprise, _LARGEST_SURPRISE))
        pairs = zip_longest(_octaves(rows), _octaves(last_rows), fillvalue=0.0)
        between = [own - last for own, last in pairs]
        span = max(1, sum(map(abs, between)))
        for octave, part in enumerate(between):
            step = max(_SHAPE_STEP, 1 / (2 + self._comparisons[octave]))
            self._shape[octave] += step * surprise * part / span
            self._comparisons[octave] += abs(part) / span


@cache
def _octaves(rows: int) -> tuple[float, ...]:
    """How much of each doubling lies between one row and so many."""
    doublings = min(math.log2(rows), _OCTAVES)
    return tuple(min(1, doublings - octave) for octave in range(math.ceil(doublings)))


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
