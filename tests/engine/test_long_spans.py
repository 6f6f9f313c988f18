"""A picture whose tokens see each other is prefilled between the steps of other requests."""

import asyncio

import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.devices import open_device
from tests.support.executors import one_sequence
from tests.support.faults import core_of
from tests.support.seeing import CONVERSATIONS, ask, scores
from tokenmill import AsyncEngine
from tokenmill.backends.batch_slices import middle_row
from tokenmill.loading.checkpoints import open_model

STREAM = {
    "prompt": "a",
    "max_tokens": 120,
    "temperature": 2,
    "ignore_eos": True,
    "seed": 0,
    "logprobs": 0,
}
PICTURES = CONVERSATIONS["two"]


@pytest.fixture(
    params=["gemma3 vision", pytest.param("gemma4 vision large", marks=pytest.mark.slow)]
)
def folder(request, family_folder):
    return family_folder(request.param)


def in_smallest_slices(engine, on_pause):
    """Each span pauses after every operation. Returns the engine's core."""
    core = core_of(engine)
    encode = core._executor.encode

    def paused(program, batch, seconds):
        slices = encode(program, batch, 0 if program == "main" else seconds)
        try:
            while True:
                next(slices)
                if program == "main":
                    on_pause(core)
                yield
        except StopIteration as finished:
            return finished.value

    core._executor.encode = paused
    return core


def test_a_stream_goes_on_beside_a_span_and_neither_changes(folder):
    with quiet_engine(folder, speculative_mode="disable") as engine:
        alone = scores(ask(engine, PICTURES))
        streamed = engine.completions.create(**STREAM).choices[0].logprobs.token_logprobs

    async def together(engine):
        return await asyncio.gather(engine.completions.create(**STREAM), ask(engine, PICTURES))

    lengths = set()

    def note_the_stream(core):
        lengths.update(len(own.tokens) for own in core.scheduler.running if not own.spans)

    with quiet_engine(
        folder, AsyncEngine, prefill_chunk_size=8, max_total_sequence_length=1024
    ) as engine:
        in_smallest_slices(engine, note_the_stream)
        stream, reply = asyncio.run(together(engine))
    assert len(lengths) > 10
    assert scores(reply) == alone
    assert stream.choices[0].logprobs.token_logprobs == streamed


@pytest.mark.parametrize("fate", ["pre-empted", "aborted"])
def test_a_span_that_loses_its_pages_leaves_nothing_in_the_cache(folder, fate):
    with quiet_engine(folder) as engine:
        alone = scores(ask(engine, PICTURES))
    pauses = []

    def interfere(core):
        pauses.append(None)
        if len(pauses) == 25 and fate == "aborted":
            core.abort(next(iter(core._generations)))
        elif len(pauses) == 25:
            core.scheduler._preempt(core.scheduler.running[0])

    with quiet_engine(folder, prefill_chunk_size=8) as engine:
        core = in_smallest_slices(engine, interfere)
        first = ask(engine, PICTURES)
        assert (
            first.choices[0].finish_reason == "abort"
            if fate == "aborted"
            else scores(first) == alone
        )
        assert scores(ask(engine, PICTURES)) == alone
        core.scheduler.check()
    assert len(pauses) > 25


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["tensor_parallel_shards", "pipeline_parallel_stages"])
def test_several_ranks_see_the_same(folder, ranks):
    with (
        quiet_engine(folder) as one,
        quiet_engine(folder, prefill_chunk_size=8, **{ranks: 2}) as two,
    ):
        expected, actual = (
            [score for _, score in scores(ask(own, PICTURES))] for own in (one, two)
        )
    assert actual == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("tokens", "expected"), [([5, -1, -2, -3, -4, 5], 1), ([5, 5, 5, -1], 2), ([-1, -2, -3], None)]
)
def test_a_batch_that_lacks_memory_is_halved_outside_its_spans(family_folder, tokens, expected):
    program = open_model(str(family_folder("gemma3 vision"))).plan.programs["main"]
    assert middle_row(one_sequence(tokens), program) == expected


@pytest.mark.slow
@pytest.mark.parametrize("device", ["torch-graphs", "triton"])
def test_the_emulated_gpu_sees_the_same(family_folder, device, monkeypatch):
    folder = family_folder("gemma3 vision")

    def likeliest(engine):
        return [score for _, score in scores(ask(engine, CONVERSATIONS["wide"], max_tokens=2))]

    with quiet_engine(folder) as engine:
        expected = likeliest(engine)
    backend = open_device(device)
    monkeypatch.setattr("tokenmill.loading.placement.open_backend", lambda *_, **__: backend)
    with quiet_engine(folder, device="torch-cpu") as engine:
        assert likeliest(engine) == pytest.approx(expected, abs=5e-3)
