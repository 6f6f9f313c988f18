"""Whole replies, with their logprobs, do not depend on load either."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.support.checkpoints import VOCABULARY, quiet_engine
from tests.support.traffic import branching_texts


def random_requests(random, count):
    texts = branching_texts(random, 70, VOCABULARY)
    return [
        {
            "prompt": random.choice(texts)[: random.randint(1, 70)],
            "max_tokens": random.randint(1, 50),
            "n": random.choice([1, 1, 5]),
            "seed": random.getrandbits(40),
            "temperature": random.choice([0, 0.8, 1.5]),
            "top_p": random.choice([1, 0.9]),
            "frequency_penalty": random.choice([0, 0.7]),
            "repetition_penalty": random.choice([1, 1.3]),
            "stop": random.choice([None, ["the", "a ", "\ufffdo"]]),
            "echo": random.random() < 0.3,
            "logprobs": 2,
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize("prefix_cache_mode", ["radix", "disable"])
def test_replies_under_pressure_equal_replies_alone(tiny, prefix_cache_mode):
    requests = random_requests(Random(0), 32)
    with quiet_engine(tiny, quantization="q4", threads=1, prefix_cache_mode="disable") as engine:
        alone = [engine.completions.create(**request).choices for request in requests]

    tight = {"max_total_sequence_length": 128, "prefill_chunk_size": 13, "max_num_sequence": 4}
    engine = quiet_engine(tiny, quantization="q4", prefix_cache_mode=prefix_cache_mode, **tight)
    with engine, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda request: engine.completions.create(**request), requests))
        metrics = engine.metrics()
    assert [reply.choices for reply in replies] == alone
    assert metrics["preemptions_sum"] > 0
    assert metrics["kv_cache_used_tokens"] == 0
    assert (metrics["cached_tokens_sum"] > 0) == (prefix_cache_mode == "radix")


def test_streamed_replies_equal_whole_ones(engine):
    for request in random_requests(Random(1), 40):
        chunks = list(engine.completions.create(**request, stream=True))
        for whole in engine.completions.create(**request).choices:
            pieces = [c for chunk in chunks for c in chunk.choices if c.index == whole.index]
            assert "".join(piece.text for piece in pieces) == whole.text
            for field in ("tokens", "token_logprobs", "text_offset"):
                joined = [item for piece in pieces for item in getattr(piece.logprobs, field)]
                assert joined == getattr(whole.logprobs, field)
            reasons = [piece.finish_reason for piece in pieces]
            assert reasons == [None] * (len(pieces) - 1) + [whole.finish_reason]
