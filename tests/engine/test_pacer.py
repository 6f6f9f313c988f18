"""The pacer and the scheduler together, with made-up step times."""

from itertools import pairwise

import pytest

from tests.support.traffic import limits_of
from tokenmill.engine.pacer import Pacer
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import ScheduledRequest, Sequence


class Machine:
    """A step takes `reading` seconds for the weights, and `row` for each row."""

    def __init__(self, reading, row, chunk_limit=512, doubling_context=float("inf")):
        self.reading, self.row, self.doubling_context = reading, row, doubling_context
        self.scheduler = Scheduler(limits_of(256, chunk_limit, pages=10_000))
        self.pacer = Pacer(chunk_limit)
        self.now, self.longest_step, self.stream_times, self.added = 0.0, 0.0, [], 0
        self.add_streams(1)  # An engine's warm-up decodes.
        self.step()
        self.scheduler.finish(self.scheduler.running[0])

    def add(self, length, priority=0):
        self.added += 1
        sequence = Sequence([self.added] * length, b"", length - 1)
        sequence.request = ScheduledRequest(priority)
        self.scheduler.add(sequence)
        return sequence

    def add_streams(self, count):
        for _ in range(count):
            self.add(1)
        self.step()

    def step(self):
        self.pacer.begin_step(self.scheduler.running)
        plan = self.scheduler.plan(self.pacer.chunk_tokens, holds_streams=self.pacer.holds_streams)
        seconds = self.reading + self.row * sum(
            work.rows * (1 + work.start / self.doubling_context) for work in plan.work
        )
        self.now, self.longest_step = self.now + seconds, max(self.longest_step, seconds)
        if any(work.sequence.caught_up_once for work in plan.work):
            self.stream_times.append(self.now)
        self.scheduler.commit(plan)
        self.pacer.observe(plan, seconds)
        for work in plan.work:
            work.sequence.tokens += [0] * (work.sequence.pending == 0)

    def prefill(self, length, priority=0):
        """Returns its seconds."""
        start, sequence = self.now, self.add(length, priority)
        self.longest_step, self.stream_times = 0.0, []
        while not sequence.caught_up_once:
            self.step()
        self.scheduler.finish(sequence)
        return self.now - start

    @property
    def gaps(self):
        times = self.stream_times
        return sorted(later - earlier for earlier, later in pairwise(times))


@pytest.mark.parametrize("streams", [1, 16, 255])
@pytest.mark.parametrize(("reading", "row"), [(0.02, 0.002), (0.1, 0.014), (1.0, 0.05)])
def test_prefill_keeps_most_of_its_rate_and_streams_a_quarter(reading, row, streams):
    alone = Machine(reading, row).prefill(6000)
    machine = Machine(reading, row)
    machine.add_streams(streams)
    assert alone / machine.prefill(6000) > 0.7
    machine.prefill(3000)  # Now that a token's time is known.
    decode = reading + streams * row
    assert machine.gaps[-1] < 1.15 * max(0.15, 4 * decode)


def test_a_small_limit_on_chunks_bounds_what_lies_between_two_tokens():
    machine = Machine(1.0, 0.01, chunk_limit=32)
    machine.add_streams(1)
    machine.prefill(1000)
    assert machine.gaps[-1] == pytest.approx(1.0 + 33 * 0.01)


def test_a_less_urgent_prompt_takes_a_third_of_a_streams_time():
    machine = Machine(0.2, 0.002)
    machine.add_streams(1)
    machine.step()
    machine.prefill(3000, priority=1)
    assert 1.4 * 0.2 < machine.gaps[len(machine.gaps) // 2] < 1.55 * 0.2


def test_decoding_is_timed_again_when_streams_have_left():
    machine = Machine(0.1, 0.014)
    machine.add_streams(100)
    machine.prefill(1000)
    for sequence in machine.scheduler.running[1:]:
        machine.scheduler.finish(sequence)
    machine.prefill(2000)
    assert machine.gaps[-4] < 4.5 * 0.114


def test_a_quick_prompt_does_not_lengthen_the_chunks_of_a_deep_one():
    machine = Machine(0.05, 0.002, doubling_context=1000)
    deep = machine.add(8000)
    while deep.computed < 6000:
        machine.step()
    machine.prefill(400)
    machine.longest_step = 0
    machine.step()
    assert 0.8 < machine.longest_step < 1.2


@pytest.mark.parametrize(("reading", "seconds"), [(0.005, 0.25), (0.05, 1), (0.5, 4), (5, 10)])
def test_a_step_without_streams_is_longer_on_a_slower_model(reading, seconds):
    machine = Machine(reading, reading / 5)
    machine.pacer.begin_step([])
    assert machine.pacer.seconds(0) == pytest.approx(seconds, rel=0.25)
