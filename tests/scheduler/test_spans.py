"""Spans, whose tokens see each other, are never cut by a chunk."""

from dataclasses import replace
from random import Random

import pytest

from tests.support.traffic import FULL
from tokenmill.ir.state import PAGE_TOKENS, StateGroup
from tokenmill.scheduler.groups import GroupLimits
from tokenmill.scheduler.scheduler import Scheduler, SchedulerLimits
from tokenmill.scheduler.sequence import ScheduledRequest, Sequence
from tokenmill.scheduler.step_plan import StepPlan

GROUPS = (GroupLimits(FULL, 24), GroupLimits(StateGroup("window", window=20), 12))
LIMITS = SchedulerLimits(3, 64, GROUPS, span_tokens=50)


def with_images(random):
    """Its texts and images are so few that prompts share prefixes."""
    tokens, spans = [], []
    for _ in range(random.randrange(4)):
        tokens += [7] * random.choice([1, 19])
        length = random.choice([2, 17, 50])
        spans.append(range(len(tokens), len(tokens) + length))
        tokens += [-length] * length
    tokens += [random.randrange(9)] * random.choice([1, 30])
    request = ScheduledRequest(random.randrange(2))
    return Sequence(tokens, b"", len(tokens) - 1, request=request, spans=tuple(spans))


@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("chunk", [1, 24, 64])
@pytest.mark.parametrize("seed", range(3))
def test_no_chunk_ends_within_a_span_and_every_prompt_finishes(seed, chunk, slices):
    random, limits = Random(seed), replace(LIMITS, chunk_tokens=chunk)
    scheduler, unsent, paused = Scheduler(limits), [with_images(random) for _ in range(25)], []

    def run(plan):
        assert plan.rows <= plan.rows + plan.spare_rows <= limits.capacity.rows
        for work in plan.work:
            assert work.start == work.sequence.computed
            assert not any(span.start < work.end < span.stop for span in work.sequence.spans)
            for table in work.sequence.block_tables:
                assert len(table.pages) * PAGE_TOKENS >= work.end
        scheduler.commit(plan)

    for _ in range(5000):
        if unsent and random.random() < 0.3:
            scheduler.add(unsent.pop())
        plan = scheduler.plan(lambda _: random.choice([1, 8, 40, 100]), slices_spans=slices)
        assert slices or not plan.long_spans
        paused += [(work, work.sequence.block_tables) for work in plan.long_spans]
        run(plan)
        if paused and random.random() < 0.3:
            work, tables = paused.pop(0)
            if work.sequence.block_tables is tables:
                run(StepPlan([work], scheduler.take_copies()))
        for sequence in [own for own in scheduler.running if not own.pending]:
            scheduler.finish(sequence)
        scheduler.check()
        if not (unsent or scheduler.running or scheduler.waiting):
            return
    pytest.fail("a prompt is stuck")
