"""A decoder and a prefill worker, over real sockets, give what one engine gives."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass, field, replace
from random import Random

import pytest

from tests.api.test_lora import make_adapter
from tests.invariance.test_replies import random_requests
from tests.support.checkpoints import VOCABULARY, edit_tensors
from tests.support.faults import Gate, core_of
from tests.support.images import about, noise
from tokenmill import AsyncEngine, ConfigError, EngineClosedError, EngineConfig
from tokenmill.api.base_engine import start_engine
from tokenmill.contracts.errors import TransferError
from tokenmill.kv_transfer import KvTransfer, connection, listener, worker
from tokenmill.kv_transfer.protocol import TransferTicket
from tokenmill.loading.load import prepare_model
from tokenmill.loading.options import LoadOptions

SECRET = "a secret of both workers"
OPTIONS = {"max_tokens": 6, "temperature": 0, "logprobs": 2}


def prompt(seed=0, length=100):
    return Random(seed).choices(range(3, VOCABULARY), k=length)


def load(model, device="cpu", quantization=None, lora=None, **config):
    config = EngineConfig(model=str(model), mode="local", verbose=False, **config)
    threads = 1 if device == "cpu" else None
    options = LoadOptions(quantization, device, threads, lora or {}, config=config)
    return start_engine(AsyncEngine, prepare_model(replace(options, kv_transfer=True)))


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.005)

    await asyncio.wait_for(poll(), 30)


@dataclass
class Pair:
    decoder: AsyncEngine
    prefiller: AsyncEngine
    receiver: KvTransfer
    sender: KvTransfer
    orders: list = field(default_factory=list)

    async def send(self, order):
        self.orders.append(order)
        await self.sender.send(order.ticket)

    async def complete(self, tokens=None, **options):
        return await self.decoder.completions.create(prompt=tokens or prompt(), **OPTIONS | options)

    async def alone(self, tokens=None, **options):
        """The reply of the prefill worker by itself, which leaves its cache empty."""
        reply = await self.prefiller.completions.create(
            prompt=tokens or prompt(), **OPTIONS | options
        )
        await asyncio.to_thread(self.prefiller.reset)
        return reply.choices

    async def counts(self):
        """Prompts that came from the prefill worker, and those that failed to."""
        metrics = await self.decoder.metrics()
        return metrics["remote_prefills_sum"], metrics["remote_prefill_failures_sum"]

    async def received_some(self):
        await until(lambda: core_of(self.decoder).transfers.peers.counters.received_pages)


async def check_nothing_is_held(engine):
    core = core_of(engine)
    peers = core.transfers.peers
    await until(lambda: not (core.has_work or peers.reservations or peers.exports))
    metrics = await engine.metrics()
    assert (metrics["reserved_pages"], metrics["kv_cache_used_tokens"]) == (0, 0)
    core.scheduler.check()


@contextlib.asynccontextmanager
async def pair_of(model, prefill=None, min_tokens=1, decoder_share=0.0, **settings):
    """`prefill` has the settings in which the prefill worker differs."""
    own = {"model": model, **settings}
    async with load(**own) as decoder, load(**own | (prefill or {})) as prefiller:
        pair = Pair(decoder, prefiller, KvTransfer(decoder, SECRET), KvTransfer(prefiller, SECRET))
        await pair.receiver.listen("127.0.0.1")
        pair.receiver.offload(lambda order: pair.send(order), min_tokens, decoder_share)
        yield pair
        for engine in (decoder, prefiller):
            with contextlib.suppress(EngineClosedError):
                await check_nothing_is_held(engine)
        await pair.receiver.close()


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"kv_cache_dtype": "q4", "quantization": "q4"}),
        ("llama", {"prefix_cache_mode": "disable"}),
        ("llama", {"sliding_window_size": 24, "attention_sink_size": 4}),
        *[(family, {}) for family in ("gemma3", "rwkv6", "qwen3_next", "t5")],
    ],
)
async def test_the_decoder_computes_one_token_and_replies_the_same(family_folder, family, settings):
    async with pair_of(family_folder(family), {"prefill_chunk_size": 21}, **settings) as pair:
        for count, length in enumerate((100, 96, 97, 2), 1):
            tokens = prompt(length, length)
            expected = await pair.alone(tokens)
            reply = await pair.complete(tokens)
            assert reply.choices == expected
            assert reply.usage.prompt_tokens_details.cached_tokens == 0
            assert await pair.counts() == (count, 0)
            assert (await pair.decoder.metrics())["prefill_tokens_sum"] == count


@pytest.mark.parametrize(
    ("family", "capacity", "share"),
    [("llama", 160, 0), ("mistral", 160, 0.3), ("qwen3_next", 1024, 0.3), ("t5", 320, 0.5)],
)
async def test_random_traffic_in_small_caches(family_folder, family, capacity, share):
    requests = [own | {"echo": False} for own in random_requests(Random(3), 14)]
    settings = {"max_total_sequence_length": capacity, "prefill_chunk_size": 21}
    async with pair_of(family_folder(family), decoder_share=share, **settings) as pair:
        expected = [await pair.prefiller.completions.create(**own) for own in requests]
        await asyncio.to_thread(pair.prefiller.reset)
        replies = await asyncio.gather(*(pair.decoder.completions.create(**r) for r in requests))
        assert [one.choices for one in replies] == [one.choices for one in expected]
        assert (await pair.counts())[0] > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline_parallel_stages": 2},
        pytest.param({"tensor_parallel_shards": 2}, marks=pytest.mark.slow),
        {"speculative_mode": "small_draft", "spec_draft_length": 3, "spec_tree_width": 2},
    ],
    ids=["stages", "ranks", "drafts"],
)
async def test_stages_ranks_and_drafts(wide, settings):
    if "speculative_mode" in settings:
        settings = settings | {"additional_models": [str(wide)]}
    prompts = [prompt(seed, 60 + 18 * seed) for seed in range(4)]
    async with pair_of(wide, {"prefill_chunk_size": 21}, **settings) as pair:
        expected = [await pair.alone(tokens, max_tokens=20) for tokens in prompts]
        replies = await asyncio.gather(*(pair.complete(one, max_tokens=20) for one in prompts))
        assert [reply.choices for reply in replies] == expected
        assert await pair.counts() == (4, 0)


async def test_only_what_the_decoder_lacks_is_sent(tiny):
    async with pair_of(tiny, min_tokens=20) as pair:
        await pair.complete(prompt(length=65))
        longer = prompt(length=65) + prompt(1, 48)
        reply = await pair.complete(longer)
        assert reply.usage.prompt_tokens_details.cached_tokens == 65
        assert [(order.begin, order.end) for order in pair.orders] == [(0, 64), (65, 112)]
        assert (await pair.decoder.metrics())["received_pages_sum"] == 4 + 3
        await check_nothing_is_held(pair.prefiller)
        assert (await pair.prefiller.metrics())["sent_pages_sum"] == 4 + 3

        await pair.complete(prompt(2, 20))
        await pair.complete([*longer, 5, 6])
        await pair.complete(prompt(3), prompt_logprobs=1)
        assert (len(pair.orders), await pair.counts()) == (2, (2, 0))


async def test_the_prefill_workers_cache_counts_and_keeps_salts_apart(tiny):
    async with pair_of(tiny) as pair:
        cached = []
        for salt in ("one", "two", "one"):
            await asyncio.to_thread(pair.decoder.reset)
            reply = await pair.complete(cache_salt=salt)
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
        assert cached == [0, 0, 99]


async def test_several_prompts_and_choices_in_a_stream(tiny):
    prompts, options = [prompt(0), [5], prompt(1)], {"n": 2, "temperature": 1, "seed": 3}
    async with pair_of(tiny) as pair:
        expected = await pair.alone(prompts, **options)
        texts = [""] * 6
        async for chunk in await pair.complete(prompts, stream=True, **options):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [choice.text for choice in expected]
        assert await pair.counts() == (2, 0)


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen2_5_vl", "qwen3_vl"])
async def test_the_prefill_worker_encodes_the_images(family_folder, family, monkeypatch):
    request = {"messages": about(noise(0), "and", noise(1)), "max_tokens": 4, "temperature": 0}
    async with pair_of(family_folder(family), {"prefill_chunk_size": 7}) as pair:
        expected = await pair.prefiller.chat.completions.create(logprobs=True, **request)
        await asyncio.to_thread(pair.prefiller.reset)
        monkeypatch.delattr(core_of(pair.decoder)._encoder, "_executor")
        reply = await pair.decoder.chat.completions.create(logprobs=True, **request)
        assert (reply.choices, await pair.counts()) == (expected.choices, (1, 0))


async def test_adapters_are_matched_by_their_weights(family_folder, tmp_path, caplog):
    base = family_folder("llama")
    a, b, c = (tmp_path / name for name in "abc")
    for seed, folder in enumerate((a, b, c)):
        make_adapter(base, folder, seed=seed)
    async with pair_of(base, {"lora": {"b": c, "a": a}}, lora={"a": a, "b": b}) as pair:
        expected = await pair.alone(model="a")
        assert (await pair.complete(model="a")).choices == expected != await pair.alone()
        assert await pair.counts() == (1, 0)
        await pair.complete(model="b")
        assert await pair.counts() == (1, 1)
        assert "no adapter with the weights" in caplog.text


@pytest.mark.parametrize(
    ("prefill", "named"),
    [
        ({"quantization": "q8"}, "differ in their weights"),
        ({"kv_cache_dtype": "q8"}, "KV cache format"),
        ({"sliding_window_size": 32}, "model settings"),
        ({"device": "reference"}, "arithmetic"),
        ({"max_single_sequence_length": 99}, "context window of 99 tokens is too small for 100"),
    ],
)
async def test_a_worker_that_differs_is_refused_by_name(tiny, caplog, prefill, named):
    async with pair_of(tiny, prefill) as pair:
        await pair.complete()
        assert await pair.counts() == (0, 1)
        assert (await pair.decoder.metrics())["received_pages_sum"] == 0
        assert named in caplog.text


async def test_weights_are_known_by_their_content(tiny, tiny_copy, caplog):
    async with pair_of(tiny, {"model": tiny_copy}) as pair:
        await pair.complete()
        edit_tensors(tiny_copy, lambda tensors: tensors["model.norm.weight"].mul_(2))
        await asyncio.to_thread(pair.prefiller.reload)
        await pair.complete(prompt(1))
        assert await pair.counts() == (1, 1)
        assert "differ in their weights." in caplog.text


async def test_tickets_cannot_be_forged_or_used_twice(tiny):
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        bystander.setblocking(False)
        async with pair_of(tiny) as pair:
            await pair.complete()
            (order,) = pair.orders
            with pytest.raises(TransferError, match="has been used"):
                await pair.sender.send(order.ticket)
            moved = replace(
                TransferTicket.verified(order.ticket, SECRET), port=bystander.getsockname()[1]
            )
            body, signature = moved.signed("another").split(".")[0], order.ticket.split(".")[1]
            for ticket in (moved.signed("another"), f"{body}.{signature}", body, "", "\ud800.é"):
                with pytest.raises(TransferError, match="not signed"):
                    await pair.sender.send(ticket)
        with pytest.raises(BlockingIOError):
            bystander.accept()


async def test_a_sender_without_the_secret_gets_nothing_and_spoils_nothing(tiny, monkeypatch):
    monkeypatch.setattr(listener, "most_unauthenticated", lambda: 3)
    async with pair_of(tiny) as pair:

        async def send_after_strangers(order, send=pair.send):
            ticket = TransferTicket.verified(order.ticket, SECRET)
            with pytest.raises(TransferError, match="another transfer secret"):
                await pair.sender.send(ticket.signed("another"), "another")
            reader, writer = await asyncio.open_connection(ticket.host, ticket.port)
            writer.write(bytes(64))
            assert len(await reader.read()) == 64  # A nonce and a proof.
            idle = [await asyncio.open_connection(ticket.host, ticket.port) for _ in range(5)]
            assert len(await idle[0][0].read()) == 32
            await send(order)
            for _, one in [(reader, writer), *idle]:
                one.close()

        pair.send = send_after_strangers
        await pair.complete()
        assert await pair.counts() == (1, 0)


async def test_a_dripping_handshake_has_a_deadline(monkeypatch):
    monkeypatch.setattr(listener, "_HANDSHAKE_SECONDS", 0.1)
    port = listener.Listener("127.0.0.1", 0, SECRET)
    reader, writer = await asyncio.open_connection(port.host, port.port)
    await reader.readexactly(32)
    closed = asyncio.create_task(reader.read())
    for _ in range(30):
        writer.write(b"a")
        if (await asyncio.wait([closed], timeout=0.05))[0]:
            break
    assert closed.done()
    assert isinstance(closed.exception(), ConnectionError | None)
    writer.close()
    await port.close()


async def _raises(order):
    raise ConnectionError("no route")


@pytest.mark.parametrize(
    ("send", "cause"),
    [
        (_raises, "no route"),
        (lambda order: asyncio.sleep(0), "answered without sending"),
        (lambda order: asyncio.sleep(1000), "No prefill worker has connected"),
    ],
)
async def test_without_a_prefill_worker_the_decoder_computes(
    tiny, monkeypatch, caplog, send, cause
):
    monkeypatch.setattr(worker, "SECONDS_TO_CONNECT", 0.1)
    prompts = [prompt(0), prompt(1)]
    async with pair_of(tiny) as pair:
        pair.send = send
        assert (await pair.complete(prompts)).choices == await pair.alone(prompts)
        assert await pair.counts() == (0, 2)
        assert cause in caplog.text


async def test_a_damaged_page_is_not_imported(tiny, monkeypatch, caplog):
    async def write(self, data, real_write=connection.Connection._write):
        is_page = isinstance(data, memoryview)
        await real_write(self, bytes([data[0] ^ 1]) + data[1:] if is_page else data)

    monkeypatch.setattr(connection.Connection, "_write", write)
    async with pair_of(tiny) as pair:
        assert (await pair.complete()).choices == await pair.alone()
        assert "damaged on the way" in caplog.text


@contextlib.asynccontextmanager
async def in_mid_transfer(model):
    """The prefill worker is held after its first chunk, whose pages have arrived."""
    async with pair_of(model, {"prefill_chunk_size": 32}) as pair:
        pair.expected = await pair.alone()
        pair.gate = Gate(pair.prefiller)
        pair.gate.allow(1)
        reply = asyncio.create_task(pair.complete(request_id="held"))
        try:
            await pair.received_some()
            yield pair, reply
        finally:
            pair.gate.open()


async def test_a_prefill_worker_dies_and_what_has_arrived_is_used(tiny, caplog):
    async with in_mid_transfer(tiny) as (pair, reply):
        await until(lambda: core_of(pair.decoder).transfers.peers.counters.received_pages == 2)
        pair.gate.fail(MemoryError())
        assert (await reply).choices == pair.expected
        assert await pair.counts() == (0, 1)
        assert (await pair.decoder.metrics())["prefill_tokens_sum"] == 100 - 32
        assert "The prefill worker has failed" in caplog.text
        pair.prefiller.terminate()


async def test_heartbeats_come_between_the_pages_of_a_slow_prefill_worker(tiny, monkeypatch):
    async with in_mid_transfer(tiny) as (pair, reply):
        heartbeats = []

        async def count(self, send=connection.Connection.send_heartbeat):
            heartbeats.append(await send(self))

        monkeypatch.setattr(connection.Connection, "send_heartbeat", count)
        await until(lambda: heartbeats)
        pair.gate.open()
        assert ((await reply).choices, await pair.counts()) == (pair.expected, (1, 0))


@pytest.mark.parametrize("how", ["cancel", "abort", "reset", "terminate"])
async def test_a_request_that_ends_in_mid_transfer_frees_both_workers(tiny, how):
    async with in_mid_transfer(tiny) as (pair, reply):
        assert (await pair.decoder.metrics())["reserved_pages"] > 0
        if how == "cancel":
            reply.cancel()
        elif how == "abort":
            await pair.decoder.abort("held")
        else:
            await asyncio.to_thread(getattr(pair.decoder, how))
        (result,) = await asyncio.gather(reply, return_exceptions=True)
        if how in ("abort", "reset"):
            assert (result.choices[0].finish_reason, await pair.counts()) == ("abort", (0, 0))
        else:
            assert isinstance(
                result, asyncio.CancelledError if how == "cancel" else EngineClosedError
            )


async def test_running_requests_may_take_the_reserved_room(tiny, caplog):
    async with pair_of(tiny, {"prefill_chunk_size": 32}, max_total_sequence_length=128) as pair:
        expected = await pair.alone()
        gate = Gate(pair.prefiller)
        gate.allow(1)
        reply = asyncio.create_task(pair.complete())
        await pair.received_some()
        await pair.complete([5], max_tokens=127, ignore_eos=True)
        gate.open()
        assert (await reply).choices == expected
        assert await pair.counts() == (0, 1)
        assert "took the room" in caplog.text


async def test_prompts_that_do_not_fit_together_do_not_wait_for_each_other(tiny, caplog):
    prompts = [prompt(0), prompt(1)]
    async with pair_of(tiny, max_total_sequence_length=128) as pair:
        assert (await pair.complete(prompts)).choices == await pair.alone(prompts)
        assert await pair.counts() == (1, 1)
        assert "no room" in caplog.text


async def test_pages_enter_between_the_steps_of_a_stream(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.kv_transfer.receiver._SHARE_OF_A_STEP", 0)
    async with pair_of(tiny, min_tokens=50) as pair:
        await pair.prefiller.completions.create(prompt=prompt(), max_tokens=1)
        executor, events = core_of(pair.decoder)._executor, []
        real_import, real_step = executor.import_page, executor.step
        executor.step = lambda *batch: (events.append("step"), real_step(*batch))[1]
        executor.import_page = lambda *page: (events.append("page"), real_import(*page))
        gate = Gate(pair.decoder)
        stream = await pair.complete([5], max_tokens=None, ignore_eos=True, stream=True)
        reply = asyncio.create_task(pair.complete())
        while not reply.done():
            gate.allow(1)
            await asyncio.wait([reply], timeout=0.02)
        gate.open()
        await stream.aclose()
        assert events.count("page") == 7
        assert "page page" not in " ".join(events)


async def test_what_cannot_transfer_is_refused(tiny, family_folder):
    async with load(family_folder("bert")) as engine:
        with pytest.raises(ConfigError, match="needs a model that generates text"):
            KvTransfer(engine, SECRET)
    async with load(tiny) as engine:
        taken = socket.create_server(("127.0.0.1", 0))
        with taken, pytest.raises(ConfigError, match="Cannot receive KV pages"):
            await KvTransfer(engine, SECRET).listen(*taken.getsockname())
        with pytest.raises(ConfigError, match="cannot connect to 0.0.0.0"):
            await KvTransfer(engine, SECRET).listen("0.0.0.0")
