"""Sizes prefill chunks by time, relative to the model's own decode step.

While sequences are decoding ("streams"), a step's prefill may take three times as long as their
decoding. On any model, prefill then runs at 3/4 of its speed alone, and the streams at 1/4.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan

_DECODE_STEPS_BESIDE_STREAMS = 3
_DECODE_STEPS_BESIDE_URGENT_STREAMS = 0.5
# A stream that gets a token this often is smooth enough, however quick its model is.
_SMOOTH_SECONDS = 0.15
# No chunk holds up an abort or a new request for longer, unless it is the smallest.
_LONGEST_SECONDS = 10.0
# Below this a step is bound by reading the weights, so a smaller one would be no quicker.
_SMALLEST_CHUNK = 8
_FIRST_CHUNK = 64
# With a smaller `prefill_chunk_size`, only one chunk runs between two tokens of a stream.
_USUAL_CHUNK = 512
# Attention over so many tokens is taken to cost as much as the rest of a token.
_CONTEXT_A_ROW = 2048
# Beside prefill, decoding is timed again after so many steps, or sooner if its load has changed.
_MOST_STEPS_UNTIMED = 16
_SIMILAR_LOAD = 1.5
# The streams decode again once prefill has used this share of its turn.
_ENOUGH = 5 / 6


class _Timing(NamedTuple):
    load: float
    """The work that was timed, in rows without context."""
    seconds: float

    def at_most(self, load: float) -> float:
        """An upper bound on the seconds for another load: time grows at most in proportion."""
        return self.seconds * max(1, load / self.load)

    def is_like(self, load: float) -> bool:
        return 1 / _SIMILAR_LOAD <= load / self.load <= _SIMILAR_LOAD


class Pacer:
    def __init__(self, chunk_limit: int) -> None:
        self._chunk_limit = chunk_limit
        self._streams: list[Sequence] = []
        self._load = 0.0
        self._decode: _Timing | None = None
        self._last_decode: _Timing | None = None
        self._quickest_decode: float | None = None
        self._steps_untimed = 0
        self._times_decoding = False
        # A prefill token's time, for each doubling of its position.
        self._tokens: dict[int, _Timing] = {}
        self._owed_seconds = 0.0

    @property
    def holds_streams(self) -> bool:
        """Whether prefill has time left in its turn, so that the next step does not decode."""
        return self._owed_seconds > 0

    def begin_step(self, running: Iterable[Sequence]) -> None:
        """`running` has the sequences that may decode beside this step's prefill."""
        streams = [
            own for own in running if own.caught_up_once and len(own.tokens) - own.computed <= 1
        ]
        self._streams = streams
        self._load = len(streams) + sum([own.computed for own in streams]) / _CONTEXT_A_ROW
        self._times_decoding = not self._times_decoding and self._must_time_decoding()

    def chunk_tokens(self, sequence: Sequence) -> int:
        """The scheduler's `Pace`."""
        if self._times_decoding:
            return 1
        if not self._tokens:
            return 2 * _SMALLEST_CHUNK if self._streams else _FIRST_CHUNK
        load = _token_load(sequence.computed)
        nearest = min(self._tokens, key=lambda own: abs(own - int(load).bit_length()))
        seconds = self.seconds(sequence.request.priority)
        if self.holds_streams and self._streams:
            seconds = min(seconds, self._owed_seconds + (1 - _ENOUGH) * seconds)
        return max(_SMALLEST_CHUNK, int(seconds / self._tokens[nearest].at_most(load)))

    def seconds(self, priority: int) -> float:
        """How long one step may spend on prefill, or on an encoder, of this priority."""
        return min(self._turn_seconds(priority), _LONGEST_SECONDS)

    def observe(self, plan: StepPlan, seconds: float) -> None:
        chunks = [work for work in plan.work if work.end - work.start > 1]
        tokens = sum([work.end - work.start for work in chunks])
        decodes = bool(self._streams) and len(chunks) < len(plan.work)
        owed, self._owed_seconds = self._owed_seconds, 0.0
        if tokens < _SMALLEST_CHUNK:
            if decodes:
                self._time_decoding(seconds)
            return
        self._steps_untimed += owed <= 0
        if decodes:  # Subtract decoding's time. The floor keeps prefill from seeming free.
            seconds = max(seconds - self._decode_seconds, seconds / 4)
        positions = sum((work.end - work.start) * work.end for work in chunks)
        load = _token_load(positions // tokens)
        self._tokens[int(load).bit_length()] = _Timing(load, max(seconds, 1e-6) / tokens)
        if self._streams and self._chunk_limit >= _USUAL_CHUNK:
            turn = self._turn_seconds(min(work.sequence.request.priority for work in chunks))
            owed = (_ENOUGH * turn if decodes else owed) - seconds
            # A further step reads the weights again, which a small remainder is not worth.
            is_worthwhile = tokens >= self._chunk_limit or owed > (self._quickest_decode or 0)
            if is_worthwhile and turn > _SMOOTH_SECONDS:
                self._owed_seconds = owed

    @property
    def _decode_seconds(self) -> float:
        return 0.0 if self._decode is None else self._decode.seconds

    def _turn_seconds(self, priority: int) -> float:
        """The time for prefill between two tokens of a stream, or between two new requests."""
        if not self._streams:
            return _seconds_alone(self._quickest_decode)
        decode = self._decode_seconds
        if any(own.request.priority < priority for own in self._streams):
            return _DECODE_STEPS_BESIDE_URGENT_STREAMS * decode
        return max(_DECODE_STEPS_BESIDE_STREAMS * decode, _SMOOTH_SECONDS - decode)

    def _must_time_decoding(self) -> bool:
        """Whether to run a step with almost no prefill, to measure how long decoding takes."""
        if not self._streams or self.holds_streams:
            return False
        if self._decode is None:
            return True
        if (1 + _DECODE_STEPS_BESIDE_STREAMS) * self._decode.at_most(self._load) <= _SMOOTH_SECONDS:
            return False
        return self._steps_untimed >= _MOST_STEPS_UNTIMED or not self._decode.is_like(self._load)

    def _time_decoding(self, seconds: float) -> None:
        timing, last = _Timing(self._load, seconds), self._last_decode
        # Another process may have slowed one step, so take the quicker of the last two.
        is_outlier = last is not None and last.is_like(self._load) and last.seconds < seconds
        self._decode, self._last_decode = last if is_outlier else timing, timing
        self._quickest_decode = min(seconds, self._quickest_decode or seconds)
        self._steps_untimed = 0


def _token_load(position: int) -> float:
    return 1 + position / _CONTEXT_A_ROW


def _seconds_alone(decode_seconds: float | None) -> float:
    """The length of a prefill step with no streams: a second, less or more by the model's speed.

    Each step reads the weights, and with experts a chunk reads many times more than a token does.
    """
    if decode_seconds is None:
        return 1.0
    return min(max(0.25, 32 * decode_seconds), max(1.0, 8 * decode_seconds))
