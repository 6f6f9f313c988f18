"""How an engine shares time and cores: among requests, with an event loop and with the host."""

import asyncio
import re
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.checkpoints import HELLO, quiet_engine
from tests.support.faults import Gate, core_of, wait_until
from tokenmill import AsyncEngine
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.engine.pacer import Pacer
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.tokenizer import Tokenizer

LONG = {"max_tokens": 500, "ignore_eos": True, "logprobs": 0, "stream": True}


def test_a_long_prompt_is_computed_in_slices_between_the_tokens_of_a_stream(tiny, monkeypatch):
    observe = Pacer.observe
    monkeypatch.setattr(
        Pacer, "observe", lambda self, plan, _: observe(self, plan, plan.rows / 256)
    )
    with quiet_engine(tiny, speculative_mode="disable") as engine:
        gate = Gate(engine)
        stream = engine.completions.create(prompt=[5] * 10, **LONG)
        gate.allow(1)
        next(stream)
        long = engine.completions.create(prompt=[6] * 900, **LONG)
        gate.allow(6)
        for _ in range(6):
            next(stream)
        # 37 tokens take the 0.15 s of a step. The first of the six may have begun without it.
        assert 5 * 35 <= engine.metrics()["prefill_tokens_sum"] - 10 <= 64 + 5 * 37
        gate.open()
        assert next(long).choices


def test_a_request_that_is_given_up_in_the_queue_computes_nothing(tiny):
    with quiet_engine(tiny, max_num_sequence=1) as engine:
        gate = Gate(engine)
        running = engine.completions.create(prompt=[5] * 10, **LONG)
        engine.completions.create(prompt=[6] * 10, **LONG).close()
        gate.allow(1)
        wait_until(lambda: engine.metrics()["finished_requests_sum"] == 1)
        assert engine.metrics()["waiting_sequences"] == 0
        running.close()
        gate.open()
        wait_until(lambda: engine.metrics()["finished_requests_sum"] == 2)
        assert engine.metrics()["prefill_tokens_sum"] == 10


def test_tokenizing_and_compiling_stay_off_the_event_loop_and_the_engines(tiny, monkeypatch):
    threads = {}

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*arguments, **options):
            threads.setdefault(name, threading.current_thread())
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    with quiet_engine(tiny, AsyncEngine) as engine:
        watch(Tokenizer, "encode")
        watch(GrammarCompiler, "compile")
        watch(core_of(engine), "step")
        options = {"messages": HELLO, "max_tokens": 1, "response_format": {"type": "json_object"}}
        asyncio.run(engine.chat.completions.create(**options))
    assert not {threads["encode"], threads["compile"]} & {threading.main_thread(), threads["step"]}


def test_engines_with_equal_threads_take_turns_on_one_pool():
    pools = [CpuBackend(threads)._device() for threads in (2, 2, 1)]
    assert pools[0] is pools[1] is not pools[2]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_threads_of_an_idle_engine_sleep_and_are_not_woken(tiny):
    def states():
        statuses = [(task / "status").read_text() for task in own]
        return [re.findall(r"(?:State|ctxt_switches):\s(\w+)", status) for status in statuses]

    def are_at_rest():
        before = states()
        time.sleep(0.2)
        return states() == before and all(state == "S" for state, *_ in before)

    tasks = Path("/proc/self/task")
    others = set(tasks.iterdir())
    with quiet_engine(tiny, device="cpu", threads=7) as engine:  # No other test has this pool.
        engine.completions.create(prompt=[5] * 100, max_tokens=3)
        own = set(tasks.iterdir()) - others
        assert len(own) >= 7
        wait_until(are_at_rest)
