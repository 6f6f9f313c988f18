"""Calls into native programs, and the native sampler for logits from any device."""

import math

import numpy as np

from tokenmill.contracts.batch import F32, Batch, loose_rows
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.native import _native


def sampling(
    sampler: _native.Sampler, logits: F32, how: SampleRows, result: Records
) -> _native.Sampling:
    rules, adjustments = how.rules.view(np.uint8), how.adjustments.view(np.uint8)
    return _native.Sampling(sampler, logits, rules, adjustments, how.masks, result.view(np.uint8))


class HostSampler:
    def __init__(self) -> None:
        device = _native.Device(_native.supported_instruction_sets()[-1], 1)
        self._sampler = _native.Sampler(device)
        self._nothing = _native.Program(device)

    def sample(self, logits: F32, how: SampleRows) -> Records:
        result = how.empty_result()
        if len(result):
            batch = loose_rows(np.zeros(len(result), np.int32))
            run(self._nothing, batch, then=sampling(self._sampler, logits, how, result))
        return result


def run(
    program: _native.Program,
    batch: Batch,
    first: int = 0,
    seconds: float = math.inf,
    then: _native.Sampling | None = None,
) -> int:
    """Returns the instruction at which it has paused, or 0."""
    return program.run(
        batch.tokens,
        batch.positions,
        batch.row_starts,
        batch.past_lens,
        batch.page_tables,
        batch.out_rows,
        batch.features,
        batch.token_types,
        batch.adapters,
        batch.source_lens,
        batch.extra_pages,
        first,
        seconds,
        then,
    )
