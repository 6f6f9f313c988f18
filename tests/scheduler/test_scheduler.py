from collections import defaultdict
from dataclasses import replace
from random import Random
from unittest.mock import Mock

import pytest

from tests.support.traffic import FULL, branching_texts, drive, limits_of, random_limits
from tokenmill.ir.state import PAGE_TOKENS, StateGroup
from tokenmill.scheduler import prefix_index
from tokenmill.scheduler.groups import most_pages_held
from tokenmill.scheduler.memory_guard import SharedMemory
from tokenmill.scheduler.prefix_index import PrefixIndex, common_length, root_key
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence

WINDOW = StateGroup("window", window=20)
SINKS = StateGroup("window", window=9, sinks=18)
RECURRENT = StateGroup("recurrent")


def check_attention(state, memory, work, pages, text):
    """Each slot holds the whole prefix whose last token was written there."""
    for at in range(work.start, work.end):
        memory[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = text[: at + 1]
    for at in range(work.end):
        if state.window is None or at < state.sinks or at > work.start - state.window:
            assert memory[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] == text[: at + 1]


def check_recurrent(state, memory, work, pages, text):
    assert work.start == 0 or memory[pages[0]]["state"] == text[: work.start]
    memory[pages[0]]["state"] = text[: work.end]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 10)) for seed in range(40)]
)
@pytest.mark.parametrize(
    "states",
    [[FULL], [WINDOW], [SINKS, FULL], [RECURRENT], [RECURRENT, FULL], [FULL, WINDOW, RECURRENT]],
    ids=lambda states: " ".join(state.kind for state in states),
)
def test_random_traffic_reads_the_right_pages_and_leaks_none(seed, states):
    random = Random(seed)
    limits = random_limits(random, 100, states)
    if seed % 2:  # No machine has this much to spare, so idle ones are recycled early.
        sizes, assured = (1,) * len(states), (2,) * len(states)
        limits = replace(limits, shared_memory=SharedMemory(sizes, assured, reserve=2**60))
    depth = 1 + seed % 3
    scheduler = Scheduler(limits, depth=depth)
    memories = [defaultdict(dict) for _ in states]
    outputs = defaultdict(list)

    def run_step(plan, text_of):
        batch = plan.batch()
        assert len(batch.tokens) <= limits.capacity.rows
        assert len(batch.out_rows) <= limits.capacity.out_rows
        assert len(plan.work) <= limits.sequences
        for group, source, target in batch.copies:
            memories[group][target] = dict(memories[group][source])
        for state, memory, table in zip(states, memories, batch.block_tables, strict=True):
            check = check_recurrent if state.kind == "recurrent" else check_attention
            # The second round sees whether one sequence wrote over another's pages.
            for _ in range(1 if check is check_recurrent else 2):
                for work, pages in zip(plan.work, table, strict=True):
                    check(state, memory, work, pages, text_of[work.sequence])
        for group, row, page in () if batch.state_writes is None else batch.state_writes:
            work = plan.work[batch.row_starts.searchsorted(row, "right") - 1]
            memories[group][page]["state"] = text_of[work.sequence][: batch.positions[row] + 1]
        for work in plan.work:
            outputs[work.sequence] += work.outputs

    completed = drive(scheduler, random, branching_texts(random, 100, 3), run_step, depth=depth)
    assert not any(group.pool.in_use for group in scheduler.groups)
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
    scheduler = Scheduler(limits_of(batch_size, 64, pages=20, kept_sequences=kept))
    leader = prompt(range(100))
    followers = [prompt(range(100), leader=leader) for _ in range(9)]
    assert run(scheduler, leader, *followers) == 100 + 9


def test_a_prefix_is_reused_to_the_token_but_not_under_another_root():
    scheduler = Scheduler(limits_of(4, 64, pages=20))
    assert run(scheduler, prompt(range(50))) == 50
    assert run(scheduler, prompt([*range(37), 0, 0])) == 2
    assert run(scheduler, prompt(range(50))) == 1
    assert run(scheduler, prompt(range(50), b"other")) == 50
    assert root_key("ab", "c") != root_key("a", "bc")


def test_sequences_that_decode_are_divided_among_the_steps_in_flight():
    scheduler = Scheduler(limits_of(8, 64, pages=20), depth=3)
    sequences = [prompt([token]) for token in range(8)]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler.commit(scheduler.plan())
    for sequence in sequences:
        sequence.tokens.append(0)
    sizes = []
    for _ in range(4):
        scheduler.commit(plan := scheduler.plan())
        sizes.append(len(plan.work))
    assert sizes == [3, 3, 2, 0]


def test_only_so_many_finished_sequences_are_kept():
    scheduler = Scheduler(limits_of(1, 64, pages=50, kept_sequences=2))
    run(scheduler, *(prompt([token] * 20) for token in range(4)))
    assert run(scheduler, prompt([3] * 20)) == 1
    assert run(scheduler, prompt([0] * 20)) == 20


@pytest.mark.parametrize(("mixes", "rows"), [(True, [1, 32]), (False, [32])])
def test_prefill_is_chunked_beside_decoding(mixes, rows):
    scheduler = Scheduler(limits_of(4, 32, pages=20, mixes_phases=mixes))
    scheduler.add(decoding := prompt([7]))
    scheduler.commit(scheduler.plan())
    decoding.tokens.append(8)
    scheduler.add(prompt(range(100)))
    assert [work.end - work.start for work in scheduler.plan().work] == rows


def test_the_integrity_check_notices_a_leak():
    scheduler = Scheduler(limits_of(4, 32, pages=20))
    scheduler.groups[0].pool.allocate()
    with pytest.raises(AssertionError):
        scheduler.check()


def test_a_window_frees_the_pages_that_it_has_passed():
    scheduler = Scheduler(limits_of(1, 16, pages=most_pages_held(WINDOW, 16), state=WINDOW))
    assert run(scheduler, prompt(range(2000))) == 2000
    assert run(scheduler, prompt([*range(2000), 5, 6])) == 2


def test_recurrent_state_is_resumed_only_where_it_was_saved():
    scheduler = Scheduler(limits_of(1, 64, pages=6, state=RECURRENT))
    assert run(scheduler, Sequence(list(range(50)), b"root", 49, snapshot_lengths=(30,))) == 50
    assert run(scheduler, prompt(range(55))) == 5
    assert run(scheduler, prompt([*range(41), 0])) == 12
    assert run(scheduler, prompt(range(20))) == 20


def test_snapshots_cut_no_chunk_and_a_failed_step_leaves_none():
    scheduler = Scheduler(limits_of(1, 64, pages=6, state=RECURRENT))
    scheduler.add(sequence := Sequence(list(range(50)), b"root", 49, snapshot_lengths=(30, 49)))
    scheduler.commit(scheduler.plan(lambda _: 20))
    plan = scheduler.plan()
    assert [(work.start, work.end) for work in plan.work] == [(20, 50)]
    assert plan.batch().state_writes[:, 1].tolist() == [9, 28]
    scheduler.abandon(plan)
    scheduler.finish(sequence)
    scheduler.check()
    assert run(scheduler, prompt(range(55))) == 55


def test_the_best_partial_page_is_found_without_a_look_at_every_sibling(monkeypatch):
    random, index, held = Random(0), PrefixIndex(), {}
    for _ in range(600):
        page, tokens = random.randrange(300), (1, *random.choices(range(3), k=random.randrange(9)))
        held[page] = tokens
        held.pop(index.publish(page, b"root", tokens), None)
    monkeypatch.setattr(prefix_index, "common_length", compared := Mock(wraps=common_length))
    for _ in range(100):
        wanted = (1, *random.choices(range(4), k=7))
        page, length = index.longest_common(b"root", wanted)
        assert length == common_length(held[page], wanted)
        assert length == max(common_length(tokens, wanted) for tokens in held.values())
        whole = [len(tokens) for tokens in held.values() if tokens == wanted[: len(tokens)]]
        assert index.longest_whole(b"root", wanted)[1] == max(whole, default=0)
    assert compared.call_count <= 2 * 100


def test_a_prompt_that_lacks_room_is_looked_up_again_only_after_a_release():
    scheduler = Scheduler(limits_of(4, 512, pages=20))
    scheduler.add(first := prompt(range(170)))
    scheduler.add(second := prompt([*range(100), *[0] * 210]))
    group = scheduler.groups[0]
    group.cached_length = Mock(wraps=group.cached_length)
    for _ in range(30):
        scheduler.commit(scheduler.plan())
        first.tokens.append(1)
    assert group.cached_length.call_count == 3
    scheduler.finish(first)
    assert [(work.sequence, work.start) for work in scheduler.plan().work] == [(second, 100)]
