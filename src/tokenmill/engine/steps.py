"""Hands a step's plan to the executor, with what the scheduler does not know of its sequences."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import Batch, indices
from tokenmill.contracts.constraint import Mask
from tokenmill.contracts.sampling import ADJUSTMENT, NO_MASKS, RULE, Records, SampleRows
from tokenmill.engine.choice import Choice, Rule, ScoredRow
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan

_NO_ADJUSTMENTS = np.zeros(0, ADJUSTMENT)


def run_step(
    executor: Executor, plan: StepPlan, choices: Mapping[Sequence, Choice]
) -> list[tuple[Choice, int, ScoredRow]]:
    """Returns each output row's choice, position and sample."""
    main = plan
    if sources := [
        work for work in plan.work if work.start < choices[work.sequence].prompt.source_length
    ]:
        for _ in executor.encode(
            "source", _batch(StepPlan(sources, plan.copies), choices), math.inf
        ):
            pass
        main = StepPlan([work for work in plan.work if work not in sources])
    if not main.work:
        return []
    rows = [(choices[work.sequence], position) for work in main.work for position in work.outputs]
    sampled = executor.step(_batch(main, choices), _sample_rows(rows))
    return [(*row, scored) for row, scored in zip(rows, sampled.tolist(), strict=True)]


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


def _sample_rows(rows: list[tuple[Choice, int]]) -> SampleRows:
    rules: list[Rule] = []
    adjustments: list[Records] = []
    masks: list[Mask] = []
    for choice, position in rows:
        rule, own, mask = choice.rule(position)
        rules.append(rule)
        if own is not None:
            adjustments.append(own)
        if mask is not None:
            masks.append(mask)
    joined = np.concatenate(adjustments) if adjustments else _NO_ADJUSTMENTS
    return SampleRows(np.array(rules, RULE), joined, np.array(masks) if masks else NO_MASKS)
