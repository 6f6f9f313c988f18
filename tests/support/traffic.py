"""Random traffic through a real scheduler."""

from collections import deque

from tokenmill.ir.state import StateGroup, pages_for
from tokenmill.scheduler.groups import GroupLimits, most_pages_held
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.sequence import ScheduledRequest, Sequence

FULL = StateGroup("full")


def limits_of(sequences, chunk_tokens, pages, state=FULL, **options):
    return SchedulerLimits(sequences, chunk_tokens, (GroupLimits(state, pages),), **options)


def random_limits(random, longest, states=(FULL,)):
    chunk_tokens, groups = random.choice([5, 16, 37, 400]), []
    for state in states:
        pages = min(pages_for(longest), most_pages_held(state, chunk_tokens) or longest)
        groups.append(GroupLimits(state, pages + random.choice([0, 3, 3 * pages])))
    return SchedulerLimits(
        sequences=random.choice([1, 3, 8]),
        chunk_tokens=chunk_tokens,
        groups=tuple(groups),
        kept_sequences=random.choice([None, None, 0, 2]),
        mixes_phases=random.random() < 0.8,
    )


def drive(scheduler, random, texts, run_step, requests=12, depth=1):
    """Have sequences follow the `texts` from random prompts on, with choices and aborts.

    `run_step(plan, text_of)` sees every plan. Returns the sequences that ran to their end.
    """
    text_of, completed, in_flight = {}, [], deque()
    while requests or scheduler.running or scheduler.waiting:
        if requests and (random.random() < 0.3 or not (scheduler.running or scheduler.waiting)):
            requests -= 1
            text = random.choice(texts)
            length = random.randint(1, len(text))
            text = text[: length + random.randint(0, 40)]
            leader = Sequence(text[:length], b"root", 0 if random.random() < 0.2 else length - 1)
            choices = range(random.choice([0, 0, 3]))
            request = ScheduledRequest(random.choice([0, 0, 0, -1, 5]))
            for sequence in [leader] + [
                Sequence(text[:length], b"root", length - 1, leader) for _ in choices
            ]:
                sequence.snapshot_lengths = tuple(sorted({length // 2, length - 1} - {0}))
                sequence.request, text_of[sequence] = request, text
                scheduler.add(sequence)

        plan = scheduler.plan(random.choice([None, None, lambda _: 9]), may_preempt=not in_flight)
        if plan.work:
            run_step(plan, text_of)
            scheduler.commit(plan)
            in_flight.append(plan)
        assert in_flight, "the scheduler is stuck"
        is_due = len(in_flight) == depth or not plan.work
        for work in in_flight.popleft().work if is_due else ():
            sequence, text = work.sequence, text_of[work.sequence]
            if sequence.finished:
                continue
            assert sequence.block_tables, "it was pre-empted in flight"
            if work.end == len(text):
                scheduler.finish(sequence)
                completed.append(sequence)
            elif work.end == len(sequence.tokens):
                sequence.tokens.append(text[work.end])
        if random.random() < 0.02:
            scheduler.finish(random.choice(list(text_of)))
        scheduler.check()
    return completed


def branching_texts(random, length, vocabulary):
    trunk = [random.randrange(vocabulary) for _ in range(length)]
    forks = [random.randrange(length) for _ in range(3)]
    branches = [trunk[:at] + [random.randrange(vocabulary) for _ in trunk[at:]] for at in forks]
    return [trunk, *branches]
