"""Hands a step's plan to the executor, with what the scheduler does not know of its sequences."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import Batch, indices
from tokenmill.contracts.constraint import Mask
from tokenmill.contracts.sampling import ADJUSTMENT, NO_MASKS, RULE, Records, SampleRows
from tokenmill.engine.choice import Choice, RowRule, Rule, ScoredRow
from tokenmill.engine.encoder import run_whole
from tokenmill.engine.speculation.drafter import Drafter
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work

_NO_ADJUSTMENTS = np.zeros(0, ADJUSTMENT)


def run_step(
    executor: Executor, plan: StepPlan, choices: Mapping[Sequence, Choice], drafter: Drafter | None
) -> list[tuple[Work, list[ScoredRow]]]:
    """Returns the samples of each work's output rows, and then of its draft."""
    main = plan
    sources = [w for w in plan.work if w.start < choices[w.sequence].prompt.source_length]
    if sources:
        run_whole(executor, "source", _batch(StepPlan(sources, plan.copies), choices))
        main = StepPlan([work for work in plan.work if work not in sources])
    if not main.work:
        return []
    rules = [_rules(work, choices[work.sequence]) for work in main.work]
    batch = _batch(main, choices)
    sampled = iter(executor.step(batch, _sample_rows(chain.from_iterable(rules))).tolist())
    if drafter is not None:
        drafter.observe(batch)
    return [(w, list(islice(sampled, len(own)))) for w, own in zip(main.work, rules, strict=True)]


def _rules(work: Work, choice: Choice) -> list[RowRule]:
    """It cuts the draft to the part that the choice could take."""
    rules = [choice.rule(position) for position in work.outputs]
    if work.draft:
        further = choice.rules_along(work.draft)
        del work.draft[len(further) :]
        rules += further
    return rules


def _batch(plan: StepPlan, choices: Mapping[Sequence, Choice]) -> Batch:
    batch, own = plan.batch(), [choices[work.sequence] for work in plan.work]
    if all(choice.attached is None and choice.adapter is None for choice in own):
        return batch
    counts = np.diff(batch.row_starts)
    source_lens = np.minimum(
        batch.past_lens, indices([choice.prompt.source_length for choice in own])
    )
    features = [
        rows
        for work, choice in zip(plan.work, own, strict=True)
        if choice.attached is not None
        for rows in choice.attached.between(work.start, work.end)
    ]
    return replace(
        batch,
        positions=batch.positions - source_lens.repeat(counts),
        features=np.concatenate(features) if features else None,
        adapters=indices(
            [-1 if choice.adapter is None else choice.adapter for choice in own]
        ).repeat(counts),
        source_lens=source_lens,
    )


def _sample_rows(rows: Iterable[RowRule]) -> SampleRows:
    rules: list[Rule] = []
    adjustments: list[Records] = []
    masks: list[Mask] = []
    for rule, own, mask in rows:
        rules.append(rule)
        if own is not None:
            adjustments.append(own)
        if mask is not None:
            masks.append(mask)
    joined = np.concatenate(adjustments) if adjustments else _NO_ADJUSTMENTS
    return SampleRows(np.array(rules, RULE), joined, np.array(masks) if masks else NO_MASKS)
