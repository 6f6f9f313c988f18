"""Logits are bit-identical whatever the batch, chunking, cache, pre-emption and thread count."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import numpy as np
import pytest

from tests.support.checkpoints import VOCABULARY, make_checkpoint
from tests.support.executors import load_executor, logits_in_chunks, one_sequence
from tests.support.traffic import branching_texts, drive, random_limits
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.state import pages_for
from tokenmill.scheduler.scheduler import Scheduler

LONGEST = 560  # Three segments of attention.


@pytest.mark.parametrize(
    ("family", "quantization", "cache"),
    [("llama", None, "f16"), ("qwen2", "q8", "q16"), ("qwen3", "q4", "q4"), ("llama", "q6", "q8")],
)
def test_logits_equal_those_of_a_lone_cold_run(checkpoint_of, isa, family, quantization, cache):
    folder = checkpoint_of(family)
    random = Random(family)
    texts = branching_texts(random, LONGEST, VOCABULARY)
    alone = load_executor(folder, quantization=quantization, threads=1, cache=cache)
    expected = [logits_in_chunks(alone, text) for text in texts]

    runs = preemptions = cached = 0
    while runs < 4 or not (preemptions and cached):
        threads = (1, 2, 3, 5)[runs % 4]
        runs += 1
        assert runs < 40, "the traffic never meets pre-emption and the cache"
        scheduler = Scheduler(random_limits(random, LONGEST))
        executor = load_executor(
            folder, "cpu", quantization, threads, scheduler.limits.capacity, cache
        )

        def run_step(plan, text_of, executor=executor):
            logits = iter(executor.forward(plan.batch()))
            for work in plan.work:
                known = work.sequence.tokens
                source = next(i for i, text in enumerate(texts) if text[: len(known)] == known)
                for position in work.outputs:
                    assert next(logits).tobytes() == expected[source][position].tobytes()

        completed = drive(scheduler, random, texts, run_step)
        preemptions += scheduler.preemptions
        cached += sum(sequence.cached_tokens for sequence in completed)
    assert np.isfinite(expected).all()


@pytest.mark.parametrize(("quantization", "cache"), [(None, "f16"), ("q8", "q16"), ("q4", "q4")])
def test_64_threads_change_no_bit_of_3000_tokens(tmp_path, quantization, cache):
    length = 3000
    folder = make_checkpoint(tmp_path, max_position_embeddings=length)
    random = np.random.default_rng(0)
    text = random.integers(VOCABULARY, size=length)
    pages = random.permutation(pages_for(length)).astype(np.int32)
    capacity = Capacity(length, length, (len(pages),))

    def logits(threads, cuts):
        executor = load_executor(folder, "cpu", quantization, threads, capacity, cache)
        for start, stop in pairwise([0, *cuts, length]):
            batch = replace(one_sequence(text[start:stop], start), block_tables=(pages[None],))
            yield executor.forward(batch).copy()

    (expected,) = logits(1, [])
    assert np.isfinite(expected).all()
    for cuts in ([], [1, 700, 701, 2047, 2049, 2600, 2950, 2995, 2998, 2999]):
        assert np.vstack(list(logits(64, cuts))).tobytes() == expected.tobytes()
