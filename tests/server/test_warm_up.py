"""What a server does before it takes requests."""

import subprocess
import sys
import threading
from functools import partial

import pytest

from tests.support.checkpoints import HELLO
from tests.support.servers import server_in_thread
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.server.registry import local
from tokenmill.text.grammar import compiler


def test_the_warm_up_does_not_compute_the_chat_templates_prompt(tiny, monkeypatch):
    computed, real_step = [], CpuExecutor.step

    def step(self, batch, sampling):
        computed.extend(batch.tokens.tolist())
        return real_step(self, batch, sampling)

    monkeypatch.setattr(CpuExecutor, "step", step)
    with server_in_thread([{"name": "m", "model": str(tiny), "preload": True}]) as server:
        reply = server.client.chat.completions.create(model="m", messages=HELLO, max_tokens=1)
    assert len(computed) == 1 + reply.usage.prompt_tokens


@pytest.mark.parametrize("pause", [0.01, 3600], ids=["in a pause", "on first use"])
def test_the_vocabulary_is_indexed_once_and_after_the_load(tiny, monkeypatch, pause):
    calls, real_index = threading.Semaphore(0), compiler.index_vocabulary

    def index(*arguments):
        calls.release()
        return real_index(*arguments)

    monkeypatch.setattr(compiler, "index_vocabulary", index)
    monkeypatch.setattr(local, "_PAUSE_SECONDS", pause)
    with server_in_thread([{"name": "m", "model": str(tiny), "preload": True}]) as server:
        chat = partial(server.client.chat.completions.create, model="m", messages=HELLO)
        chat(max_tokens=1)
        has_paused = pause < 1
        assert calls.acquire(timeout=60 if has_paused else 0) == has_paused
        reply = chat(max_tokens=1, response_format={"type": "json_object"})
        assert reply.choices[0].message.content.startswith("{")
        assert calls.acquire(blocking=False) != has_paused


def test_a_server_starts_without_the_http_client():
    """With its command line, httpx takes a sixth of the time of all imports."""
    code = "import sys, tokenmill.cli.served_models, tokenmill.server.runner; print(*sys.modules)"
    assert "httpx" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
