"""A stream's pauses while a long prompt arrives: on one server, and with a prefill server.

The decoder has one core. The prefill server and this client share a second.
"""

import argparse
import contextlib
import os
import random
import secrets
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import httpx

from benchmarks.machine import MODEL, processor, spread
from benchmarks.servers import serving
from tokenmill.system import host

# The stream starts again after so many tokens, or its own context would slow it down.
STREAM_TOKENS = 512
QUIET_GAPS = 200


def stream_gaps(client: httpx.Client, gaps: list[float], stop: threading.Event) -> None:
    # With log probabilities every token has a chunk, even one that ends inside a character.
    body = {"prompt": "Once", "max_tokens": STREAM_TOKENS, "ignore_eos": True, "logprobs": 0}
    while not stop.is_set():
        with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            last = None
            for line in reply.raise_for_status().iter_lines():
                if stop.is_set():
                    break
                if line.startswith("data: {"):
                    now = time.perf_counter()
                    if last is not None:
                        gaps.append(now - last)
                    last = now


def long_text(client: httpx.Client, tokens: int, seed: int) -> str:
    """A text, so that the decoder has to tokenize it."""
    words = " ".join(topics.values()).split()
    text = " ".join(random.Random(seed).choices(words, k=tokens))
    ids = client.post("/tokenize", json={"prompt": text}).raise_for_status().json()["tokens"]
    return client.post("/detokenize", json={"tokens": ids[:tokens]}).json()["prompt"]


def measure(client: httpx.Client, prompt: str, reply_tokens: int) -> tuple[str, dict[str, float]]:
    gaps: list[float] = []
    stop = threading.Event()
    body = {"prompt": prompt, "max_tokens": reply_tokens, "temperature": 0}
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream_gaps, client, gaps, stop)
        try:
            while len(gaps) < QUIET_GAPS and not streaming.done():
                time.sleep(0.05)
            quiet, start = len(gaps), time.perf_counter()
            reply = client.post("/v1/completions", json=body).raise_for_status().json()
            seconds = time.perf_counter() - start
            time.sleep(0.5)
        finally:
            stop.set()
        streaming.result()
    usual = statistics.median(gaps[:quiet])
    return reply["choices"][0]["text"], {
        "usual gap, ms": 1000 * usual,
        "longest pause without the prompt, ms": 1000 * max(gaps[:quiet]),
        "longest pause beside the prompt, ms": 1000 * max(gaps[quiet:]),
        "that pause over the usual gap": max(gaps[quiet:]) / usual,
        "the prompt's reply, s": seconds,
    }


@contextlib.contextmanager
def decoder_client(
    arguments: argparse.Namespace, core: int, is_split: bool
) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "tokenmill", "serve", arguments.model, "--threads", 1]
    command += ["--quantization", arguments.quantization, "--speculative-mode", "disable"]
    command += ["--kv-cache-dtype", arguments.kv_cache_dtype]
    variables = {"TOKENMILL_TRANSFER_SECRET": secrets.token_hex(16)}
    with contextlib.ExitStack() as servers:
        if is_split:
            command += ["--kv-transfer-address", "127.0.0.1:0"]
            command += ["--prefill-url", servers.enter_context(serving(command, variables)).url]
        decoder = servers.enter_context(serving(["taskset", "-c", core, *command], variables))
        with httpx.Client(base_url=decoder.url, timeout=None, trust_env=False) as client:
            yield client
            if is_split:
                (model,) = client.get("/status").json()["models"]
                assert model["counters"]["remote_prefills"] == arguments.rounds, "a transfer failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", default="q8")
    parser.add_argument("--kv-cache-dtype", default="f16")
    parser.add_argument("--prompt-tokens", type=int, default=6000)
    parser.add_argument("--reply-tokens", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--split-only", action="store_true", help="Leave out the single server.")
    arguments = parser.parse_args()

    by_core = {host.read_cores(Path("/"), [cpu]).pop(): cpu for cpu in os.sched_getaffinity(0)}
    if len(cores := sorted(by_core.values())[:2]) < 2:
        sys.exit("This needs two physical cores.")
    os.sched_setaffinity(0, cores[1:])
    print(f"{processor()}; {arguments.model} {arguments.quantization}; {arguments.rounds} rounds")
    replies = set()
    for is_split in (True,) if arguments.split_only else (True, False):
        with decoder_client(arguments, cores[0], is_split) as client:
            prompts = [
                long_text(client, arguments.prompt_tokens, n) for n in range(arguments.rounds)
            ]
            rounds = [measure(client, prompt, arguments.reply_tokens) for prompt in prompts]
        texts, figures = zip(*rounds, strict=True)
        replies.add(texts)
        print("With a prefill server:" if is_split else "On one server:")
        for name in figures[0]:
            print(f"  {name}: {spread([one[name] for one in figures], 1)}")
    assert len(replies) == 1, "the replies differ"


if __name__ == "__main__":
    main()
