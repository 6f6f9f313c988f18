"""The engines as servers of one GGUF file, and the requests that time them."""

import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx

from benchmarks import llama_cpp

_START_SECONDS = 600
_DRAWS = 20
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Setup:
    file: Path
    threads: int
    streams: int
    window: int
    is_avx2: bool
    launcher: Sequence[str] = ()
    """Comes before the server's command, and replaces itself with that."""


def random_prompt(generator: random.Random, length: int) -> list[int]:
    return [generator.randrange(1000, 30000) for _ in range(length)]


class ShortReplyError(Exception):
    """A peer has ended a reply early, in spite of `ignore_eos`."""


def _with_new_prompts(attempt: Callable[[], _Result]) -> _Result:
    """Random prompts make odd replies, which a peer may cut short or fail on."""
    for _ in range(_DRAWS - 1):
        try:
            return attempt()
        except ShortReplyError as error:
            print(f"Drawing new prompts after a short reply: {error}", file=sys.stderr)
        except httpx.HTTPStatusError as error:
            # ik_llama.cpp's answer where a reply ends inside a character.
            if error.response.status_code != 500:
                raise
            print("Drawing new prompts after HTTP 500.", file=sys.stderr)
    return attempt()


class Server:
    def __init__(self, client: httpx.Client, pid: int) -> None:
        self._client = client
        self.url = client.base_url
        self.pid = pid

    def complete(self, prompt: str, tokens: int) -> None:
        """Samples so many tokens, with the same settings on each engine."""
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "seed": 0}
        body |= {"temperature": 0.8, "top_k": 40, "top_p": 1, "min_p": 0}
        usage = self._client.post("/v1/completions", json=body).raise_for_status().json()["usage"]
        assert usage["completion_tokens"] == tokens, usage

    def rates(
        self, generator: random.Random, streams: int, prefill: int, decode: int
    ) -> dict[str, float]:
        """Tokens a second, of whole requests. The second ones find their prompts in the cache."""

        def attempt() -> dict[str, float]:
            prompts = [random_prompt(generator, prefill) for _ in range(streams)]
            rates = {"prefill": streams * prefill / self._seconds(prompts, 1, cached=range(8))}
            if decode:
                seconds = self._seconds(prompts, decode, range(prefill - 1, prefill + 1))
                rates["decode"] = streams * decode / seconds
            return rates

        return _with_new_prompts(attempt)

    def rates_of_one_prompt(
        self, generator: random.Random, prefill: int, decode: int
    ) -> tuple[list[int], dict[str, float]]:
        """Also returns the prompt, from which `decode_rate` can go on."""

        def attempt() -> tuple[list[int], dict[str, float]]:
            prompt = random_prompt(generator, prefill)
            seconds = self._seconds([prompt], 1, cached=range(8))
            return prompt, {
                "prefill": prefill / seconds,
                "decode": self.decode_rate(prompt, decode),
            }

        return _with_new_prompts(attempt)

    def decode_rate(self, cached_prompt: list[int], tokens: int) -> float:
        """Leaves out the first token, since a recurrent model resumes a little before it."""
        cached = range(len(cached_prompt) - 16, len(cached_prompt) + 1)
        first = self._seconds([cached_prompt], 1, cached)
        return tokens / (self._seconds([cached_prompt], 1 + tokens, cached) - first)

    def _seconds(self, prompts: Sequence[list[int]], tokens: int, cached: range) -> float:
        def complete(prompt: list[int]) -> None:
            body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
            usage = (
                self._client.post("/v1/completions", json=body).raise_for_status().json()["usage"]
            )
            if usage["completion_tokens"] < tokens:
                raise ShortReplyError(usage)
            counts = usage["prompt_tokens"], usage["completion_tokens"]
            assert counts == (len(prompt), tokens), usage
            assert usage["prompt_tokens_details"]["cached_tokens"] in cached, usage

        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            list(pool.map(complete, prompts))
            return time.perf_counter() - start


def tokenmill_server(
    setup: Setup,
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
    options: Sequence[object] = (),
) -> contextlib.AbstractContextManager[Server]:
    command = [python, "-m", "tokenmill", "serve", setup.file, "--threads", setup.threads]
    command += ["--mode", "server", "--max-num-sequence", setup.streams]
    command += ["--max-single-sequence-length", setup.window, "--speculative-mode", "disable"]
    instruction_set = {"TOKENMILL_ISA": "avx2"} if setup.is_avx2 else {}
    return serving([*setup.launcher, *command, *options], {**(variables or {}), **instruction_set})


def llama_server(
    setup: Setup, flash_attention: str, options: Sequence[str] = (), program: str | None = None
) -> contextlib.AbstractContextManager[Server]:
    command = [program or llama_cpp.tool("llama-server")]
    command += ["--model", setup.file, "--threads", setup.threads]
    command += ["--parallel", setup.streams, "--ctx-size", setup.streams * setup.window]
    # Saving a slot's earlier prompt to memory would be timed with the next one.
    command += ["--flash-attn", flash_attention, "--cache-ram", 0, "--host", "127.0.0.1"]
    command = [*setup.launcher, *command, *options]
    return serving(command, llama_cpp.avx2_environment() if setup.is_avx2 else {})


@contextlib.contextmanager
def serving(command: Sequence[object], variables: Mapping[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = list(map(str, [*command, "--port", port]))
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(arguments, env=os.environ | variables, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(arguments)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.03)
            yield Server(client, process.pid)
        finally:
            process.kill()


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
