"""Logits are bit-identical whatever the batch, chunking, cache, pre-emption and thread count."""

from random import Random

import numpy as np
import pytest

from tests.support.checkpoints import VOCABULARY
from tests.support.executors import load_executor, logits_in_chunks
from tests.support.traffic import branching_texts, drive, random_limits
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
