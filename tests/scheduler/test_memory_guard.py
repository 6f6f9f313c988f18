"""Engines that each planned with all of a machine's memory, which here is 1,000 pages."""

import pytest

from tests.support.traffic import limits_of
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.scheduler.memory_guard import SharedMemory
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.system import host

MEMORY, RESERVE = 1000, 50


class Machine:
    """Counts a page as taken once a step has written to it."""

    def __init__(self):
        self.written = set()

    def free(self):
        return MEMORY - len(self.written)

    def engine(self):
        shared = SharedMemory((1,), (10,), RESERVE)
        return Scheduler(limits_of(4, 256, pages=850, shared_memory=shared))

    def run(self, scheduler, token, pages):
        """The pages of a prompt that were cached, or None if it ran out of memory."""
        tokens = [token] * (pages * PAGE_TOKENS)
        scheduler.add(sequence := Sequence(tokens, b"root", len(tokens) - 1))
        while sequence.pending and scheduler.out_of_memory() is None:
            (work,) = (plan := scheduler.plan()).work
            table = sequence.block_tables[0].pages
            self.written |= {
                (scheduler, table[place // PAGE_TOKENS]) for place in range(work.start, work.end)
            }
            scheduler.commit(plan)
        cached = None if sequence.pending else sequence.cached_tokens // PAGE_TOKENS
        scheduler.finish(sequence)
        scheduler.check()
        return cached


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(host, "available_memory", machine.free)
    return machine


@pytest.mark.parametrize("count", [1, 2, 4])
def test_prefix_caches_leave_as_much_free_as_each_takes(machine, count):
    engines = [machine.engine() for _ in range(count)]
    for token in range(40):
        for engine in engines:
            assert machine.run(engine, token, 25) == 0
    assert machine.free() == pytest.approx(MEMORY / (count + 1), abs=25)


def test_a_conversation_beyond_that_share_still_hits_the_cache(machine):
    engine = machine.engine()
    assert machine.run(engine, 1, 700) == 0
    assert machine.run(engine, 1, 750) == 700
    assert machine.run(engine, 2, 5) == 0
    assert machine.run(engine, 1, 800) == 745


def test_a_sequence_stops_before_the_machine_is_full(machine):
    first, second = machine.engine(), machine.engine()
    assert machine.run(first, 1, 700) == 0
    assert machine.run(second, 1, 700) is None
    assert RESERVE - 256 // PAGE_TOKENS <= (left := machine.free()) < RESERVE
    # The blank pages that it gave back do not go before those that are paid for.
    assert machine.run(second, 2, 200) == 0
    assert machine.free() == left
