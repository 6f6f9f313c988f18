"""What a server does before it takes requests."""

from tests.support.checkpoints import HELLO
from tests.support.servers import server_in_thread
from tokenmill.backends.cpu.executor import CpuExecutor


def test_the_warm_up_does_not_compute_the_chat_templates_prompt(tiny, monkeypatch):
    computed, real_step = [], CpuExecutor.step

    def step(self, batch, sampling):
        computed.extend(batch.tokens.tolist())
        return real_step(self, batch, sampling)

    monkeypatch.setattr(CpuExecutor, "step", step)
    with server_in_thread([{"name": "m", "model": str(tiny), "preload": True}]) as server:
        reply = server.client.chat.completions.create(model="m", messages=HELLO, max_tokens=1)
    assert len(computed) == 1 + reply.usage.prompt_tokens
