"""Chooses where to cut a model into pipeline stages.

A pipeline is as fast as its slowest stage, so the stages get equal work as far as memory allows.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import Backend, Capacity, Footprint, WeightSource
from tokenmill.contracts.errors import ConfigError
from tokenmill.ir.passes import cut_points
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.stages import Span, stage_capacity, stage_of

Costs = NDArray[np.float64]
"""[first block, block after the last] of a stage. Infinite where that is no span of blocks."""


def block_edges(plan: ModelPlan, stages: int) -> list[int]:
    """The first operation of each block that cannot be cut further, and then the program's end."""
    main = plan.programs["main"]
    edges = [0, *cut_points(main), len(main.ops)]
    if stages >= len(edges):
        raise ConfigError(
            f"pipeline_parallel_stages is {stages}, but this model can be cut into at most "
            f"{len(edges) - 1}."
        )
    return edges


def partition(
    backend: Backend,
    plan: ModelPlan,
    weights: WeightSource,
    capacity: Capacity,
    memories: Sequence[int],
) -> list[Span]:
    """`memories` are the bytes that each stage may use. If no cuts fit, it gives the nearest."""
    edges = block_edges(plan, len(memories))

    def footprint(span: Span) -> Footprint:
        return backend.footprint(
            stage_of(plan, span), weights, stage_capacity(plan, span, capacity)
        )

    blocks = list(pairwise(edges))
    work = _sums([_multiplications(stage_of(plan, span)) for span in blocks])
    parts = list(map(footprint, blocks))
    held = _sums([part.weights + part.of_state(capacity.pages) for part in parts])
    estimates = held + _maxima([part.buffers for part in parts])

    # Blocks share only some of their buffers, so each estimate is corrected by the real size.
    shortfalls = [0.0] * len(memories)
    while True:
        needs = [estimates + shortfall for shortfall in shortfalls]
        cuts = list(pairwise(_fitting_cuts(work, needs, memories)))
        spans = [(edges[first], edges[last]) for first, last in cuts]
        known = shortfalls
        shortfalls = [
            max(shortfall, footprint(span).total(capacity.pages) - estimates[cut])
            for shortfall, span, cut in zip(known, spans, cuts, strict=True)
        ]
        if shortfalls == known:
            return spans


def _fitting_cuts(work: Costs, needs: Sequence[Costs], memories: Sequence[int]) -> list[int]:
    fills = [need / max(memory, 1) for need, memory in zip(needs, memories, strict=True)]
    fullest = max(1.0, _best_cuts(fills)[0])
    return _best_cuts([np.where(fill <= fullest, work, np.inf) for fill in fills])[1]


def _multiplications(plan: ModelPlan) -> int:
    """Those by weights, for one token. Of a mixture of experts, only the chosen ones count."""
    return sum(
        times * plan.weights[name].rows * (plan.weights[name].columns or 0)
        for op in plan.programs["main"].ops
        for name, times in op.products()
    )


def _sums(values: Sequence[float]) -> Costs:
    totals = np.cumsum([0.0, *values])
    sums: Costs = totals[None, :] - totals[:, None]
    sums[np.tril_indices(len(totals))] = np.inf
    return sums


def _maxima(values: Sequence[float]) -> Costs:
    maxima = np.zeros((len(values) + 1,) * 2)
    for first in range(len(values)):
        maxima[first, first + 1 :] = np.maximum.accumulate(values[first:])
    return maxima


def _best_cuts(costs: Sequence[Costs]) -> tuple[float, list[int]]:
    """The least cost that the costliest stage can have, and each stage's first block for that."""
    worst, choices = costs[0][0], []
    for own in costs[1:]:
        candidates = np.maximum(worst[:, None], own)
        choices.append(candidates.argmin(axis=0))
        worst = candidates.min(axis=0)
    cuts = [len(worst) - 1]
    for firsts in reversed(choices):
        cuts.append(int(firsts[cuts[-1]]))
    return float(worst[-1]), [0, *reversed(cuts)]
