"""Calls into native programs, and the native sampler for logits from any device."""

import math

import numpy as np

from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.native import _native


def native_sampling(
    sampler: _native.Sampler, logits: F32, sampling: SamplingMetadata, result: Records
) -> _native.Sampling:
    params, adjustments = sampling.params.view(np.uint8), sampling.adjustments.view(np.uint8)
    return _native.Sampling(
        sampler, logits, params, adjustments, sampling.masks, result.view(np.uint8)
    )


class HostSampler:
    """Samples on one thread of the CPU, for a back end that has no sampler of its own."""

    def __init__(self) -> None:
        device = _native.Device(_native.supported_instruction_sets()[-1], 1)
        self._sampler = _native.Sampler(device)

    def sample(self, logits: F32, sampling: SamplingMetadata) -> Records:
        result = sampling.empty_result()
        if len(result):
            native_sampling(self._sampler, logits, sampling, result).run()
        return result


def run(
    program: _native.Program,
    batch: Batch,
    first: int = 0,
    seconds: float = math.inf,
    then: _native.Sampling | None = None,
) -> int:
    """Runs from the place `first` for about so many seconds, and `then` after the last.

    Returns the place at which it has paused, or 0 at the end. A place is an instruction's index,
    or a number beyond those if it lies within an instruction.
    """
    return program.run(
        batch.tokens,
        batch.positions,
        batch.row_starts,
        batch.past_lens,
        batch.block_tables,
        batch.out_rows,
        batch.copies,
        batch.features,
        batch.token_types,
        batch.adapters,
        batch.source_lens,
        batch.extra_pages,
        batch.state_reads,
        batch.state_writes,
        first,
        seconds,
        then,
    )
