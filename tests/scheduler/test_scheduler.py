from collections import defaultdict
from random import Random

import pytest

from tests.support.traffic import branching_texts, drive, random_limits
from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.scheduler.prefix_index import root_key
from tokenmill.scheduler.scheduler import Scheduler, SchedulerLimits
from tokenmill.scheduler.sequence import Sequence


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_reads_the_right_pages_and_leaks_none(seed):
    random = Random(seed)
    limits = random_limits(random, 100)
    scheduler = Scheduler(limits)
    # Each slot stands for the whole prefix whose last token was written there.
    memory = defaultdict(dict)
    outputs = defaultdict(list)

    def run_step(plan, text_of):
        batch = plan.batch(1)
        assert len(batch.tokens) <= limits.capacity.rows
        assert len(batch.out_rows) <= limits.capacity.out_rows
        assert len(plan.work) <= limits.sequences
        for _, source, target in batch.copies:
            memory[target] = dict(memory[source])
        for work, pages in zip(plan.work, batch.page_tables[0], strict=True):
            for at in range(work.start, work.end):
                memory[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = work.sequence.tokens[: at + 1]
            outputs[work.sequence] += work.outputs
        for work, pages in zip(plan.work, batch.page_tables[0], strict=True):
            for at in range(work.end):
                held = memory[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS]
                assert held == text_of[work.sequence][: at + 1]

    completed = drive(scheduler, random, branching_texts(random, 100, 3), run_step)
    assert scheduler.pool.in_use == 0
    assert completed
    for sequence in completed:
        assert outputs[sequence] == list(range(outputs[sequence][0], len(sequence.tokens)))


def prompt(tokens, root=b"root", leader=None):
    return Sequence(list(tokens), root, len(tokens) - 1, leader)


def run(scheduler, *sequences):
    """Run each sequence until its prompt is computed. Returns the tokens computed."""
    for sequence in sequences:
        scheduler.add(sequence)
    computed = 0
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan()
        scheduler.commit(plan)
        for work in plan.work:
            computed += work.end - work.start
            if work.sequence.pending == 0:
                scheduler.finish(work.sequence)
    return computed


@pytest.mark.parametrize("kept", [None, 0])
@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_choices_share_the_prompt_whatever_the_batch_size(batch_size, kept):
    scheduler = Scheduler(SchedulerLimits(batch_size, 64, pages=20, kept_sequences=kept))
    leader = prompt(range(100))
    followers = [prompt(range(100), leader=leader) for _ in range(9)]
    assert run(scheduler, leader, *followers) == 100 + 9


def test_a_prefix_is_reused_to_the_token_but_not_under_another_root():
    scheduler = Scheduler(SchedulerLimits(4, 64, pages=20))
    assert run(scheduler, prompt(range(50))) == 50
    assert run(scheduler, prompt([*range(37), 0, 0])) == 2
    assert run(scheduler, prompt(range(50))) == 1
    assert run(scheduler, prompt(range(50), b"other")) == 50
    assert root_key("ab", "c") != root_key("a", "bc")


def test_only_so_many_finished_sequences_are_kept():
    scheduler = Scheduler(SchedulerLimits(1, 64, pages=50, kept_sequences=2))
    run(scheduler, *(prompt([token] * 20) for token in range(4)))
    assert run(scheduler, prompt([3] * 20)) == 1
    assert run(scheduler, prompt([0] * 20)) == 20


@pytest.mark.parametrize(("mixes", "rows"), [(True, [1, 32]), (False, [32])])
def test_prefill_is_chunked_beside_decoding(mixes, rows):
    scheduler = Scheduler(SchedulerLimits(4, 32, pages=20, mixes_phases=mixes))
    scheduler.add(decoding := prompt([7]))
    scheduler.commit(scheduler.plan())
    decoding.tokens.append(8)
    scheduler.add(prompt(range(100)))
    assert [work.end - work.start for work in scheduler.plan().work] == rows


def test_the_integrity_check_notices_a_leak():
    scheduler = Scheduler(SchedulerLimits(4, 32, pages=20))
    scheduler.pool.allocate()
    with pytest.raises(AssertionError):
        scheduler.check()
