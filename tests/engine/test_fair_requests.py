"""Priorities and passing in a whole engine, where they must change no bit of any result."""

import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import large_model
from tests.support.checkpoints import quiet_engine
from tests.support.faults import Gate, core_of, wait_until
from tokenmill import BadRequestError
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.engine.encoder import Encoder, encoder_input_batch, run_whole
from tokenmill.engine.tiers.fetch import Fetch

SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2, "seed": 1}


def scores(chunks):
    choices = [choice for chunk in chunks for choice in chunk.choices]
    ordered = sorted(choices, key=lambda choice: choice.index)
    return [score for choice in ordered for score in choice.logprobs.token_logprobs]


@pytest.mark.parametrize(
    ("places", "first"), [(1, {"priority": 1}), (2, {"n": 6})], ids=["priority", "choices"]
)
def test_a_request_that_gives_way_keeps_its_bits(tiny, places, first):
    requests = [{"prompt": list(range(5, 45)), **first}, {"prompt": [7, 8, 9], "max_tokens": 2}]
    requests = [SCORED | request for request in requests]
    with quiet_engine(tiny, max_num_sequence=places, speculative_mode="disable") as engine:
        expected = [scores([engine.completions.create(**request)]) for request in requests]
        engine.reset()
        gate = Gate(engine)
        streams = [engine.completions.create(**requests[0], stream=True)]
        gate.allow(3)
        wait_until(lambda: engine.metrics()["decode_tokens_sum"] >= 2)
        streams.append(engine.completions.create(**requests[1], stream=True))
        gate.allow(3)
        wait_until(lambda: engine.metrics()["finished_requests_sum"] == 1)
        assert core_of(engine).scheduler.preemptions == 1
        gate.open()
        assert list(map(scores, streams)) == expected
        for wrong in ("1", 0.5, True, 2**63):
            with pytest.raises(BadRequestError, match="priority"):
                engine.completions.create(prompt=[5], priority=wrong)


def test_mixed_priorities_in_a_small_cache_keep_their_bits(tiny):
    rng = random.Random(0)
    extras = [{}, {"repetition_penalty": 1.3}, {"logit_bias": {9: 3}, "presence_penalty": 1}]
    requests = [
        SCORED
        | {"prompt": [5] * 40 + rng.choices(range(5, 99), k=rng.choice([2, 30, 120]))}
        | {"n": rng.choice([1, 1, 4]), "priority": -index // 4, **rng.choice(extras)}
        for index in range(24)
    ]
    sizes = {"max_single_sequence_length": 192, "max_total_sequence_length": 256}
    with quiet_engine(tiny, max_num_sequence=3, **sizes) as engine:
        expected = [scores([engine.completions.create(**request)]) for request in requests]
        engine.reset()
        gate, streams = Gate(engine), []
        for request in requests:
            streams.append(engine.completions.create(**request, stream=True))
            gate.allow(2)
            wait_until(lambda: gate.is_spent)
        gate.open()
        assert list(map(scores, streams)) == expected
        assert core_of(engine).scheduler.preemptions > 0


class Inputs:
    """An encoder over a real model, which pauses after every instruction."""

    def __init__(self, executor):
        self.executor, self.encoder, self.done = executor, Encoder(executor, 512), []

    def add(self, owner, length, count=1, priority=0):
        tokens = [1000 + place for place in range(length)]
        for _ in range(count):
            one = EncoderInput("encoder", tokens, range(1))
            self.encoder.add(owner, priority, one, partial(self._take, owner, one))

    def _take(self, owner, one, rows):
        self.done.append((owner, one, rows))

    def advance(self, slices=1, seconds=0):
        for _ in range(slices):
            self.encoder.advance(lambda priority: seconds)

    def finish(self):
        """Returns the owners in the order of their results, which it checks."""
        while self.encoder.has_work:
            self.advance()
        for _, one, rows in self.done:
            alone = run_whole(self.executor, "encoder", encoder_input_batch([one]))
            np.testing.assert_array_equal(rows, alone)
        return [owner for owner, _, _ in self.done]


@pytest.fixture(scope="module")
def encoder_executor():
    with quiet_engine("sentence-transformers/all-MiniLM-L6-v2") as engine:
        yield core_of(engine)._executor


def test_a_short_text_interrupts_a_batch_of_a_long_request(encoder_executor):
    inputs = Inputs(encoder_executor)
    inputs.add("long", 260, count=2)
    for number in range(3):
        inputs.advance(9)
        inputs.add("short", 5 + 14 * number)
        while len(inputs.done) <= number:
            inputs.advance()
    inputs.add("given up", 9)
    inputs.advance(4)
    inputs.encoder.cancel("given up")
    assert inputs.finish() == ["short"] * 3 + ["long"] * 2


def test_a_less_urgent_text_waits_for_seven_batches_at_most(encoder_executor):
    inputs = Inputs(encoder_executor)
    inputs.add("batch", 5, priority=1)
    for number in range(8):
        inputs.add(number, 5)
        inputs.advance(seconds=600)
    assert inputs.finish() == [*range(7), "batch", 7]


def test_a_step_restores_more_pages_than_are_read_ahead():
    search = SimpleNamespace(on_device=list, pages=lambda has: list(range(200)))
    tiers = SimpleNamespace(has=None, touch=len, lost=list, get=lambda page: b"page")
    fetch = Fetch(search, tiers, threading.Event())
    assert [page for page, _ in fetch.take(seconds=600)] == list(range(200))


@pytest.fixture(scope="module")
def tokenizer():
    return large_model.stand_in_tokenizer()


@pytest.mark.parametrize(
    ("drafter", "accuracy", "is_cached", "least"),
    [
        (large_model.LLAMA_8B, 0.8, True, 0.95),
        (large_model.LLAMA_8B, 0.0, False, 0.95),
        (large_model.LLAMA_1B, 0.8, False, 1.05),
    ],
)
def test_catching_up_costs_little_and_lets_a_small_drafter_pay(
    tokenizer, drafter, accuracy, is_cached, least
):
    assert large_model.speedup(tokenizer, drafter, accuracy, 1, 2048, 128, is_cached) > least
