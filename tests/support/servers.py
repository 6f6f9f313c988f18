"""Real servers on loopback."""

import asyncio
import contextlib
import queue
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.faults import wait_until
from tokenmill.catalog.reading import entry_of
from tokenmill.server.registry.local import LocalModels
from tokenmill.server.runner import HttpServer, bind
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings

# The real command, with a model that is slow, and that fails or hangs on a marked prompt.
DIES_ON, HANGS_ON = [7, 7, 7], [8, 8, 8]
SLOWED = f"""
import time
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.cli.main import main

def step(self, batch, sampling, real_step=CpuExecutor.step):
    time.sleep(0.02 + 0.002 * len(batch.tokens))
    # A step that times decoding may have taken the prompt's first token.
    if batch.tokens[-2:].tolist() == {DIES_ON[1:]}:
        raise MemoryError("a secret cause")
    if batch.tokens[-2:].tolist() == {HANGS_ON[1:]}:
        time.sleep(1000)
    return real_step(self, batch, sampling)

CpuExecutor.step = step
main()
"""


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def client_from(address, url):
    transport = httpx.HTTPTransport(local_address=address)
    return httpx.Client(base_url=url, transport=transport, timeout=60, trust_env=False)


def cached_tokens(http, prompt, headers=None, **fields):
    body = {"prompt": prompt, "max_tokens": 1, **fields}
    reply = http.post("/v1/completions", json=body, headers=headers).raise_for_status()
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def key_tokens(http, headers=None):
    """The metrics' counts, by a key's name and "prompt", "cached" or "completion"."""
    counts = Counter()
    for family in text_string_to_metric_families(http.get("/metrics", headers=headers).text):
        if kind := re.fullmatch(r"tokenmill_key_(\w+)_tokens", family.name):
            counts.update({(one.labels["key"], kind[1]): one.value for one in family.samples})
    return counts


class Clients:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = (s.value for family in families for s in family.samples if s.name == name)
        return value


class Server(Clients):
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        wait_until(lambda: "listening on" in self.log or process.poll() is not None, 120)
        assert process.poll() is None, self.log
        super().__init__(re.search(r"listening on (\S+)", self.log)[1])

    @property
    def log(self):
        return self._log_path.read_text()


def server_in_thread(entries, **settings):
    """For tests that reach into an engine, which `engine(name)` gives them."""
    models = LocalModels(map(entry_of, entries), None, transfer=settings.get("transfer"))
    return serving_in_thread(models, **settings)


@contextlib.contextmanager
def serving_in_thread(models, **settings):
    urls = queue.SimpleQueue()
    http = HttpServer(Service(models, ServerSettings(**settings)), urls.put)
    with bind("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(http.run_on(listener)))
        thread.start()
        try:
            server = Clients(urls.get(timeout=120))
            server.entries, server.service = models.entries, http._service
            server.engine = lambda name: models._current[name].engine
            with server.http, server.client:
                yield server
        finally:
            http.drain()
            http.drain()
            thread.join()


def running_server(model, *flags, slowed=False):
    launcher = ["-c", SLOWED] if slowed else ["-m", "tokenmill"]
    return running([sys.executable, *launcher, "serve", model, "--port", 0, *flags])


@contextlib.contextmanager
def running(command, **options):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            server = Server(process, Path(log.name))
            with server.http, server.client:
                yield server
        finally:
            process.kill()
            process.wait()
