"""A reader of the manual: a shell and a Python prompt in an empty folder, with an empty home."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from tests.support.faults import wait_until
from tests.support.manual import ROOT, with_small_model

_START_SECONDS = 180
# It takes a block from each line of its input, and writes a line to the given pipe after each.
_PYTHON_PROMPT = """
import json, os, sys
requests, sys.stdin, scope = sys.stdin, open(os.devnull), {"__name__": "__main__"}
for request in requests:
    place, code = json.loads(request)
    exec(compile(code, place, "exec"), scope)
    os.write(int(sys.argv[1]), b"done\\n")
"""


class Reader:
    """Use it in a network namespace of its own, by which it finds the processes that it started."""

    def __init__(self, home, hub_url):
        self._home, self.folder = home, home / "work"
        self._log = home / "log"
        self._servers, self._python = [], None
        (self.folder / "examples").mkdir(parents=True)
        for path in filter(Path.is_file, ROOT.glob("examples/**/*")):
            self.save(path.relative_to(ROOT), with_small_model(path.read_text("utf-8")))
        inherited = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY")
        self._variables = {
            **{name: os.environ[name] for name in inherited if name in os.environ},
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "HF_ENDPOINT": hub_url,
            "HF_HUB_ETAG_TIMEOUT": str(_START_SECONDS),  # That hub hashes a file when it is asked.
        }

    def save(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")

    def run_shell(self, script, typed=""):
        """Returns what it printed. Its exported variables and its folder carry over."""
        state = self._home / "variables"
        self._log.write_text("")
        process = self._start_shell(f"{script}\nenv -0 > {state}", self._log, subprocess.PIPE)
        process.communicate(typed.encode())
        assert process.returncode == 0, f"{script}\n{self._log.read_text('utf-8')}"
        self._variables = dict(pair.split("=", 1) for pair in state.read_text().split("\0")[:-1])
        self.folder = Path(self._variables["PWD"])
        return self._log.read_text("utf-8")

    def run_python(self, code, place):
        """Returns what it printed. Its names carry over."""
        if self._python is None:
            reading, writing = os.pipe()
            command = [sys.executable, "-c", _PYTHON_PROMPT, str(writing)]
            self._python = self._start(command, self._log, subprocess.PIPE, pass_fds=[writing])
            os.close(writing)
            self._finished = os.fdopen(reading)
        self._log.write_text("")
        self._python.stdin.write(json.dumps([place, code]).encode() + b"\n")
        self._python.stdin.flush()
        assert self._finished.readline(), f"{code}\n{self._log.read_text('utf-8')}"
        return self._log.read_text("utf-8")

    def start_server(self, script, url):
        """Returns what it had printed when `url` first answered."""
        log = self._home / f"server-{len(self._servers)}"
        process = self._start_shell(script, log, subprocess.DEVNULL)
        self._servers.append(process)
        wait_until(lambda: _answers(url) or process.poll(), _START_SECONDS)
        assert not process.poll(), f"{script}\n{log.read_text('utf-8')}"
        return log.read_text("utf-8")

    def stop_servers(self):
        for process in self._servers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            wait_until(lambda group=process.pid: not _is_running(group))

    def close(self):
        """Also ends what has detached itself, as a deployment does."""
        own = os.readlink("/proc/thread-self/ns/net")
        assert own != os.readlink(f"/proc/{os.getppid()}/ns/net")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if process.pid != os.getpid() and os.readlink(f"/proc/{process.pid}/ns/net") == own:
                    process.kill()
        for server in self._servers:
            server.wait()
        if self._python:
            self._python.communicate()
            self._finished.close()

    def _start_shell(self, script, log, stdin):
        return self._start(["bash", "-e", "-o", "pipefail", "-c", script], log, stdin)

    def _start(self, command, log, stdin, **options):
        with log.open("ab") as output:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._variables,
                stdin=stdin,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )


def _answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def _is_running(group):
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(process.pid) == group and process.info["status"] != psutil.STATUS_ZOMBIE:
                return True
    return False
