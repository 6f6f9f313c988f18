import subprocess
import sys

import openai
import psutil
import pytest

from tests.support.checkpoints import HELLO
from tests.support.faults import wait_until
from tokenmill import EngineConfig, ModelLoadError, PopenServer


def test_it_serves_within_the_block_only(tiny):
    config = EngineConfig(max_single_sequence_length=64)
    with PopenServer(tiny, engine_config=config, port=0) as server:
        client = openai.OpenAI(base_url=server.openai_v1_base_url, api_key="none", max_retries=0)
        assert client.models.list().data[0].max_model_len == 64
        reply = client.chat.completions.create(model=server.model, messages=HELLO, max_tokens=2)
        assert reply.usage.extra["completion_tokens"] == 2
    with pytest.raises(openai.APIConnectionError):
        client.models.list()
    server.terminate()


def test_a_failed_start_gives_its_cause(tmp_path):
    with pytest.raises(ModelLoadError, match="config.json"):
        PopenServer(tmp_path, port=0).start()


def test_the_server_ends_with_a_killed_parent(tiny):
    script = f"import tokenmill; s = tokenmill.PopenServer({str(tiny)!r}, port=0); s.start()"
    command = [sys.executable, "-c", f"{script}; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
