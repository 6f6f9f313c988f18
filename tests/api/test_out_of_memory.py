"""Too little memory gives one clear message at every entry point."""

import errno
import mmap
import subprocess
import sys

import numpy as np
import pytest

from tests.support.servers import server_in_thread
from tokenmill import Engine, ModelLoadError
from tokenmill.backends.cpu.memory import allocate
from tokenmill.system.out_of_memory import is_out_of_memory

REFUSED = {
    "python": lambda *_, **__: bytearray(1 << 60),
    "numpy": lambda *_, **__: np.empty(1 << 60, np.uint8),
    "mmap": lambda *_, **__: mmap.mmap(-1, 1 << 60),
    "native": lambda *_, **__: allocate(1 << 60, []),
}
# The real command, whose address space may hardly grow once its weights are due.
CAPPED = """
import resource, psutil
from tokenmill.cli.main import main
from tokenmill.frontend import model

def open_engine(*arguments, real_open=model.open_engine):
    limit = psutil.Process().memory_info().vms + (1 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    return real_open(*arguments)

model.open_engine = open_engine
main()
"""


@pytest.mark.parametrize("allocator", REFUSED)
@pytest.mark.parametrize("step", ["loading.load.describe", "frontend.model.open_engine"])
def test_a_load_raises_model_load_error(tiny, monkeypatch, allocator, step):
    monkeypatch.setattr(f"tokenmill.{step}", REFUSED[allocator])
    with pytest.raises(ModelLoadError, match="not enough memory"):
        Engine(tiny)


def test_other_errors_are_not_taken_for_it():
    assert not is_out_of_memory(OSError(errno.ENOSPC, "No space left on device"))
    assert not is_out_of_memory(ValueError("The field std::bad_alloc is not known."))


@pytest.mark.parametrize(
    "command",
    [
        ["run", "MODEL", "Hi"],
        pytest.param(["serve", "MODEL", "--port", "0"], marks=pytest.mark.slow),
    ],
)
def test_a_command_prints_one_line(tiny, command):
    arguments = [str(tiny) if word == "MODEL" else word for word in command]
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, *arguments], capture_output=True, input="", text=True
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "error: There is not enough memory. `ulimit -v` limits this process" in result.stderr


def test_a_request_gets_503_and_the_server_goes_on(tiny, monkeypatch, caplog):
    body = {"prompt": "Hi", "max_tokens": 1}
    with server_in_thread([{"name": "tiny", "model": str(tiny)}]) as server:
        with monkeypatch.context() as patch:
            patch.setattr("tokenmill.engine.core.Generation", REFUSED["numpy"])
            reply = server.http.post("/v1/completions", json=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "out_of_memory")
        assert server.http.post("/v1/completions", json=body).status_code == 200
    assert "Traceback" not in caplog.text
