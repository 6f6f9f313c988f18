"""Who passes whom, and that nobody waits for ever."""

from itertools import count

import pytest

from tests.support.traffic import limits_of
from tokenmill.scheduler.batch_tables import BatchTable
from tokenmill.scheduler.request_queue import MOST_PASSES, MOST_URGENT_PASSES
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import BlockTable, ScheduledRequest, Sequence, page_array


class Traffic:
    def __init__(self, sequences, pages=2000, **options):
        self.scheduler = Scheduler(limits_of(sequences, 256, pages, **options))
        self.rows = 0
        self._texts = count(1)

    def add(self, length, reply=1, priority=0, n=1, start=()):
        """Returns the request's last choice."""
        tokens = [*start, *[next(self._texts)] * length]
        request, leader = ScheduledRequest(priority), None
        for _ in range(n):
            sequence = Sequence(list(tokens), b"", len(tokens) - 1, leader, request=request)
            sequence.max_length = len(tokens) + reply
            leader = leader or sequence
            self.scheduler.add(sequence)
        return sequence

    def step(self, steps=1):
        """Returns the rows of each sequence in the last step."""
        for _ in range(steps):
            self.scheduler.commit(plan := self.scheduler.plan())
            self.rows += plan.rows
            for sequence in (work.sequence for work in plan.work if not work.sequence.pending):
                sequence.tokens.append(0)
                if len(sequence.tokens) == sequence.max_length:
                    self.scheduler.finish(sequence)
        return {work.sequence: work.rows for work in plan.work}

    def steps_until(self, is_done, arrive=lambda: None):
        for steps in range(1, 2000):
            arrive()
            self.step()
            if is_done():
                self.scheduler.check()
                return steps
        raise AssertionError("it starves")


def test_a_short_prompt_passes_a_long_one_in_a_short_step():
    traffic = Traffic(4)
    long, _ = traffic.add(6000), traffic.add(6000)
    assert traffic.step() == {long: 256}
    short = traffic.add(4)
    assert traffic.step() == {short: 4, long: 32}
    assert traffic.step() == {long: 256}
    assert traffic.scheduler.running == [long]


def test_a_long_prompt_that_is_nearly_all_cached_is_short():
    traffic = Traffic(4)
    chat = traffic.add(5000)
    traffic.steps_until(lambda: chat.finished)
    traffic.add(3000)
    traffic.step()
    turn = traffic.add(20, start=chat.tokens)
    assert traffic.step()[turn] == 21


def test_prompts_of_like_length_keep_their_order():
    traffic = Traffic(4)
    first, second = traffic.add(1000), traffic.add(600)
    assert traffic.step(3) == {first: 256}
    assert traffic.step() == {first: 232, second: 24}


@pytest.mark.parametrize("sequences", [1, 3, 16])
def test_long_prompts_finish_in_a_flood_of_short_ones(sequences):
    traffic = Traffic(sequences)
    longs = [traffic.add(1024) for _ in range(3)]
    steps = traffic.steps_until(lambda: longs[-1].finished, lambda: traffic.add(250))
    assert all(own.finished for own in longs)
    assert steps <= 3 * (1024 / 32 + MOST_PASSES + 1)


def test_a_prompt_that_needs_the_whole_pool_is_passed_only_so_often():
    traffic = Traffic(8, pages=40)
    traffic.add(10, reply=5)
    traffic.step()
    whole = traffic.add(630)
    steps = traffic.steps_until(lambda: whole.finished, lambda: traffic.add(10, reply=5))
    assert MOST_PASSES < steps < MOST_PASSES + 5 + 630 / 32 + 2


@pytest.mark.parametrize("kept", [None, 0])
def test_many_choices_give_up_one_place_and_compute_nothing_twice(kept):
    traffic = Traffic(4, kept_sequences=kept)
    choices = traffic.add(100, reply=20, n=128)
    assert len(traffic.step(10)) == 4
    other = traffic.add(4, reply=3)
    assert traffic.step()[other] == 4
    assert traffic.scheduler.preemptions == 1
    traffic.steps_until(lambda: not traffic.scheduler.running and choices.finished)
    assert traffic.rows == 99 + 128 * 20 + 4 + 2


def test_two_requests_with_many_choices_share_the_batch_evenly():
    traffic = Traffic(6)
    first = traffic.add(10, reply=50, n=128)
    traffic.step(5)
    second = traffic.add(10, reply=50, n=128)
    traffic.step(20)
    assert (first.request.running, second.request.running) == (3, 3)
    assert traffic.scheduler.preemptions == 3


def test_with_one_place_another_request_waits_for_one_choice():
    traffic = Traffic(1)
    traffic.add(10, reply=20, n=128)
    traffic.step()
    other = traffic.add(200)
    assert traffic.steps_until(lambda: other.finished) == 20


def test_priority_goes_before_length_and_arrival():
    traffic = Traffic(1)
    requests = [traffic.add(4, priority=1), traffic.add(100), traffic.add(200, priority=-1)]
    assert [next(iter(traffic.step())) for _ in requests] == requests[::-1]


@pytest.mark.parametrize(("sequences", "pages"), [(2, 100), (8, 14)], ids=["places", "pages"])
def test_an_urgent_request_pre_empts_the_latest_less_urgent_one(sequences, pages):
    traffic = Traffic(sequences, pages)
    earlier, later = (traffic.add(80, reply=12, priority=1) for _ in range(2))
    traffic.step(3)
    peer = traffic.add(80, priority=1)
    assert traffic.step().keys() == {earlier, later}
    urgent = traffic.add(80)
    assert not traffic.scheduler.plan(may_preempt=False).work
    assert traffic.step() == {earlier: 1, urgent: 80}
    traffic.steps_until(lambda: earlier.finished and later.finished and peer.finished)


def test_a_request_that_urgent_ones_keep_passing_takes_their_priority():
    traffic = Traffic(1)
    batch = traffic.add(4, reply=10, priority=100)
    traffic.step()
    steps = traffic.steps_until(lambda: batch.finished, lambda: traffic.add(4))
    assert steps == MOST_URGENT_PASSES + 9


@pytest.mark.parametrize("places", [1, 2, 8])
def test_a_request_finishes_although_each_later_one_is_more_urgent_than_the_last(places):
    traffic, priorities = Traffic(places), count(-1, -1)

    def arrive():
        for _ in range(places):
            traffic.add(10, reply=2, priority=next(priorities))

    passed = traffic.add(300, reply=50)
    steps = traffic.steps_until(lambda: passed.finished, arrive)
    assert steps <= 2 * (MOST_URGENT_PASSES + MOST_PASSES) + 300 / 32 + 50


def test_less_urgent_requests_that_advance_keep_their_priority():
    traffic = Traffic(2)
    _, waiting = (traffic.add(4, reply=200, priority=100) for _ in range(2))
    for _ in range(100):
        urgent = traffic.add(4)
        assert urgent in traffic.step()
    assert waiting.request.priority == 100


def test_a_reused_table_follows_every_change():
    tables = [BlockTable(page_array(range(1, length + 1))) for length in (70, 3, 40)]
    reused = BatchTable()

    def check(rows):
        array = reused.fill(rows)
        assert array.flags.c_contiguous
        assert array.tolist() == [
            [*own.pages, *[0] * (array.shape[1] - len(own.pages))] for own in rows
        ]
        return array

    first = check(tables)
    tables[0].put(70, 99)
    tables[2].put(5, 0)
    assert check(tables).base is first.base
    for rows in (tables[::-1], tables[1:], tables[1:2], tables + tables):
        check(rows)
