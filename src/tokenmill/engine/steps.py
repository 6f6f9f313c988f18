"""Turns a step's plan into the executor's input, with what the scheduler does not know."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import Batch, indices
from tokenmill.contracts.constraint import Mask
from tokenmill.contracts.sampling import ADJUSTMENT, NO_MASKS, RULE, Records, SampleRows
from tokenmill.engine.choice import Choice, RowRule, Rule, ScoredRow
from tokenmill.engine.encoder import run_whole
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work

_NO_ADJUSTMENTS = np.zeros(0, ADJUSTMENT)


@dataclass(frozen=True)
class PreparedStep:
    """The arguments of `Executor.step`, and the works that they stand for."""

    batch: Batch
    how: SampleRows
    works: list[Work]

    def samples(self, records: Records) -> list[tuple[Work, list[ScoredRow]]]:
        """For each work, the samples of its output rows, and then of its draft."""
        rows = iter(records.tolist())
        return [(w, list(islice(rows, len(w.outputs) + len(w.draft)))) for w in self.works]


def prepare_step(
    executor: Executor, plan: StepPlan, choices: Mapping[Sequence, Choice]
) -> PreparedStep | None:
    """Runs the works that store an encoder's output. Returns the others, if there are any."""
    main = plan
    sources = [w for w in plan.work if w.start < choices[w.sequence].prompt.source_length]
    if sources:
        run_whole(executor, "source", _batch(StepPlan(sources, plan.copies), choices))
        main = StepPlan([work for work in plan.work if work not in sources])
    if not main.work:
        return None
    rules = [rule for work in main.work for rule in _rules(work, choices[work.sequence])]
    return PreparedStep(_batch(main, choices), _sample_rows(rules), main.work)


def _rules(work: Work, choice: Choice) -> list[RowRule]:
    """It cuts the draft to the part that the choice could take."""
    rules = [choice.rule(position) for position in work.outputs]
    if work.draft:
        further = choice.draft_rules(work.draft)
        work.draft[:] = further
        rules += further.values()
    return rules


def _batch(plan: StepPlan, choices: Mapping[Sequence, Choice]) -> Batch:
    batch = plan.batch()
    # The choice of each of the batch's sequences, of which a tree of drafts has several.
    own = [choices[work.sequence] for work in plan.work for _ in range(1 + len(work.forks))]
    if all(choice.attached is None and choice.adapter is None for choice in own):
        return batch
    counts = np.diff(batch.row_starts)
    source_lens = np.minimum(
        batch.past_lens, indices([choice.prompt.source_length for choice in own])
    )
    features = [
        rows
        for work in plan.work
        if (attached := choices[work.sequence].attached) is not None
        for rows in attached.between(work.start, work.end)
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
