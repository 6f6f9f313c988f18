"""What the largest requests cost a server whose memory is capped. It needs Linux.

    python -m benchmarks.costly_requests [--only TEXT]

A request may take 20 times its body, 5 times its reply and 50 MB. It must be served, or refused
within 2 s, and may pause a running stream for 0.5 s.
"""

import argparse
import contextlib
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx
import psutil

from benchmarks import tables
from benchmarks.servers import Server, serving
from benchmarks.tables import spread

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MB = 10**6
_CAP = 2000 * _MB
_REFUSAL_SECONDS = 2
_PAUSE_SECONDS = 0.5
# A server that keeps more than this from earlier requests is replaced, lest it hide a cost.
_MOST_KEPT = 20 * _MB


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: Callable[[], dict[str, Any]]
    copies: int = 1
    is_for_encoder: bool = False
    warm_up: dict[str, Any] | None = None
    """A cheap request that goes first. The memory that it leaves in use is not counted."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: int
    seconds: float
    cpu_seconds: float
    megabytes: float
    bound: float
    pause: float | None
    missed: tuple[str, ...]


def prose(characters: int) -> str:
    text = "".join(topics.values())
    return (text * (characters // len(text) + 1))[:characters]


def said(content: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": content}]


def ids(count: int) -> list[int]:
    return [1000 + index % 30_000 for index in range(count)]


def wrong_types() -> Iterator[Case]:
    halves = [0.5] * 2_500_000
    for path, body in {
        "/v1/completions": {"prompt": halves},
        "/v1/chat/completions": {"messages": said(halves)},
        "/v1/messages": {"messages": said(halves)},
        "/v1/responses": {"input": said(halves)},
        "/v1/embeddings": {"input": halves},
        "/detokenize": {"tokens": halves},
        "/api/generate": {"prompt": "a", "context": halves},
        "/completion": {"prompt": halves},
        "/api/v1/default/smol/run/predict": {"prompt": "a", "allowed_token_ids": halves},
    }.items():
        yield Case("2.5 million 0.5s", path, body.copy)
    yield Case(
        "900,000 unknown keys",
        "/v1/completions",
        lambda: {"prompt": "a", "response_format": dict.fromkeys(map(str, range(900_000)), 0)},
    )
    yield Case("10 million empty lists", "/v1/completions", lambda: {"prompt": [[]] * 10**7})


def far_over_the_window() -> Iterator[Case]:
    text = prose(900_000)
    for path, body in {
        "/v1/completions": {"prompt": text},
        "/v1/chat/completions": {"messages": said(text)},
        "/v1/messages": {"messages": said(text)},
        "/v1/responses": {"input": text},
        "/api/chat": {"messages": said(text)},
        "/completion": {"prompt": [text, "a"]},
        "/api/v1/default/smol/run/predict": {"prompt": text},
    }.items():
        yield Case("12 prompts of 0.9 MB", path, body.copy, copies=12)
    chat, complete = "/v1/chat/completions", "/v1/completions"
    yield Case("15 MB of text", chat, lambda: {"messages": said(prose(15 * _MB))})
    yield Case("900,000 parts", chat, lambda: {"messages": said(["a"] * 900_000)})
    yield Case("5 million ids", complete, lambda: {"prompt": ids(5 * 10**6)})
    yield Case("250 prompts of 60 KB", complete, lambda: {"prompt": [prose(60_000)] * 250})


def large_replies() -> Iterator[Case]:
    def scored(count: int, **fields: object) -> Callable[[], dict[str, Any]]:
        return lambda: {"prompt": ids(count), "max_tokens": 1, **fields}

    path = "/v1/completions"
    yield Case("3,000 ids, 20 logprobs, n=128", path, scored(3000, prompt_logprobs=20, n=128))
    yield Case("200 ids, 20 logprobs, n=128", path, scored(200, prompt_logprobs=20, n=128))
    yield Case(
        "200 ids echoed, 20 logprobs, n=128", path, scored(200, echo=True, logprobs=20, n=128)
    )
    endless = scored(1, logprobs=20, n=128, max_tokens=8000, ignore_eos=True)
    yield Case("8,000 tokens, 20 logprobs, n=128", path, endless)
    yield Case(
        "1 MB repeated 128 times", "/completion", scored(1, n_cmpl=128, cache_salt="a" * _MB)
    )
    yield Case("4 MB of prose", "/tokenize", lambda: {"prompt": prose(4 * _MB)})
    yield Case("2 MB of one letter", "/tokenize", lambda: {"prompt": "a" * 2 * _MB})
    yield Case("4 MB of spaces", "/tokenize", lambda: {"prompt": " " * 4 * _MB})
    yield Case("1 MB in pieces", "/tokenize", lambda: {"content": prose(_MB), "with_pieces": True})
    yield Case("2 MB", "/v1/messages/count_tokens", lambda: {"messages": said(prose(2 * _MB))})
    yield Case("2.5 million ids", "/detokenize", lambda: {"tokens": ids(2_500_000)})


def many_choices() -> Iterator[Case]:
    def asking(**fields: object) -> Callable[[], dict[str, Any]]:
        return lambda: {"prompt": ids(100), "max_tokens": 2, "n": 128, **fields}

    full_batch = asking()()  # Its choices touch as many pages of the KV cache.
    biases = dict.fromkeys(map(str, ids(16_384)), 1)
    path = "/v1/completions"
    yield Case("16,384 biases, n=128", path, asking(logit_bias=biases), warm_up=full_batch)
    penalized = asking(logit_bias=biases, repetition_penalty=1.1)
    yield Case("16,384 biases and a penalty, n=128", path, penalized, warm_up=full_batch)


def large_grammars() -> Iterator[Case]:
    def asking(schema: dict[str, Any], n: int = 1) -> Callable[[], dict[str, Any]]:
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return lambda: {"prompt": "a", "max_tokens": 4, "n": n, "response_format": form}

    properties = {f"field{index}": {"type": "string"} for index in range(3500)}
    wide = {"type": "object", "properties": properties}
    path = "/v1/completions"
    first = asking({"type": "boolean"})()  # It has the vocabulary indexed.
    for name, schema in {
        "a schema of 3,500 properties": wide,
        "an enum of 10,000": {"enum": list(map(str, ids(10_000)))},
        "a pattern of 10^9": {"pattern": "^((a{1000}b){1000}c){1000}$"},
    }.items():
        yield Case(name, path, asking(schema), warm_up=first)
    yield Case("a schema, n=128", path, asking({"type": "object"}, 128), warm_up=first | {"n": 128})


def for_an_encoder() -> Iterator[Case]:
    for name, body in {
        "4 MB, truncated": lambda: {"input": prose(4 * _MB), "truncate": True},
        "4 MB, not truncated": lambda: {"input": prose(4 * _MB), "truncate": False},
        "2,000 words": lambda: {"input": list(map(str, range(2000)))},
    }.items():
        yield Case(name, "/v1/embeddings", body, is_for_encoder=True)


def capped_server(model: str, is_encoder: bool) -> contextlib.AbstractContextManager[Server]:
    command = ["prlimit", f"--data={_CAP}", sys.executable, "-m", "tokenmill", "serve", model]
    command += ["--served-model-name", "smol", "--quantization", "q8", "--threads", "1"]
    if not is_encoder:
        command += ["--max-total-sequence-length", "16384", "--speculative-mode", "disable"]
    return serving(command, {})


def memory(server: Server, name: str) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return 1024 * int(re.findall(rf"{name}:\s+(\d+) kB", status)[0])


@contextlib.contextmanager
def running_stream(client: httpx.Client) -> Iterator[list[float]]:
    """The times of the chunks of a stream that starts before the block and ends after it."""
    times: list[float] = []
    has_started, is_done = threading.Event(), threading.Event()

    def read() -> None:
        body = {"prompt": "a", "stream": True, "max_tokens": 8000, "allowed_token_ids": [1000]}
        with client.stream("POST", "/v1/completions", json=body) as response:
            for _ in response.raise_for_status().iter_raw():
                times.append(time.perf_counter())
                has_started.set()
                if is_done.is_set():
                    return

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        has_started.wait(60)
        try:
            yield times
        finally:
            is_done.set()
        reading.result()


def memory_at_rest(server: Server, client: httpx.Client, is_encoder: bool) -> int:
    """After one ordinary request, so that the weights and the working memory count."""
    if is_encoder:
        client.post("/v1/embeddings", json={"input": prose(500)}).raise_for_status()
        return memory(server, "VmRSS")
    with running_stream(client):
        return memory(server, "VmRSS")


def measure(
    server: Server, client: httpx.Client, case: Case, at_rest: int, streams: bool
) -> Outcome:
    body = json.dumps(case.body(), separators=(",", ":")).encode()

    def send(_: int) -> tuple[int, int]:
        with client.stream("POST", case.path, content=body) as response:
            return response.status_code, sum(map(len, response.iter_raw()))

    if case.warm_up is not None:
        client.post(case.path, json=case.warm_up).raise_for_status()
        at_rest = memory(server, "VmRSS")
    process = psutil.Process(server.pid)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
    beside = running_stream(client) if streams else contextlib.nullcontext([])
    with beside as times, ThreadPoolExecutor(case.copies) as pool:
        start, busy = time.perf_counter(), sum(process.cpu_times()[:2])
        statuses, sizes = zip(*pool.map(send, range(case.copies)), strict=True)
        seconds, busy = time.perf_counter() - start, sum(process.cpu_times()[:2]) - busy
    status, cost = max(statuses), memory(server, "VmHWM") - at_rest
    bound = 20 * len(body) * case.copies + 5 * sum(sizes) + 50 * _MB
    pause = max((later - earlier for earlier, later in pairwise(times)), default=None)
    checks = {
        "status": status in (200, 400, 413),
        "time": status == 200 or seconds <= _REFUSAL_SECONDS,
        "memory": cost <= bound,
        "pause": not streams or (pause is not None and pause <= _PAUSE_SECONDS),
    }
    missed = tuple(name for name, holds in checks.items() if not holds)
    return Outcome(case, status, seconds, busy, cost / _MB, bound / _MB, pause, missed)


def show(outcomes: Sequence[Outcome]) -> None:
    """Cases that differ only in their route share a row, if they end in the same way."""
    figures = ("Seconds", "CPU seconds", "MB", "Bound, MB", "Longest pause, s")
    tables.header("Request", "Route", "Status", *figures, "Target")
    for (name, status, missed), group in groupby(
        outcomes, lambda one: (one.case.name, one.status, one.missed)
    ):
        same = list(group)
        pauses = [one.pause for one in same if one.pause is not None]
        tables.row(
            name,
            f"`{same[0].case.path}`" if len(same) == 1 else f"{len(same)} routes",
            status,
            spread([one.seconds for one in same], 2),
            spread([one.cpu_seconds for one in same], 2),
            spread([one.megabytes for one in same]),
            f"{min(one.bound for one in same):.0f}",
            f"{max(pauses):.2f}" if pauses else "",
            f"**{' and '.join(missed)} missed**" if missed else "met",
        )
    misses = sum(bool(one.missed) for one in outcomes)
    tables.note(f"Cases that miss a target: {misses} of {len(outcomes)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--only", default="", help="A pattern for the names and routes to run.")
    parser.add_argument(
        "--no-stream",
        dest="streams",
        action="store_false",
        help="Run no stream, so that the CPU time is the request's own.",
    )
    parser.add_argument("--strict", action="store_true", help="Fail if a case misses a target.")
    arguments = parser.parse_args()
    cases = [*wrong_types(), *far_over_the_window(), *large_replies(), *many_choices()]
    cases += [*large_grammars(), *for_an_encoder()]
    cases = [case for case in cases if re.search(arguments.only, f"{case.name} {case.path}")]
    outcomes = []
    while cases:
        is_encoder = cases[0].is_for_encoder
        streams = arguments.streams and not is_encoder
        with (
            capped_server(_ENCODER if is_encoder else arguments.model, is_encoder) as server,
            httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
        ):
            at_rest = memory_at_rest(server, client, is_encoder)
            while cases and cases[0].is_for_encoder == is_encoder:
                outcomes.append(measure(server, client, cases.pop(0), at_rest, streams))
                if memory(server, "VmRSS") > at_rest + _MOST_KEPT:
                    break
    show(outcomes)
    sys.exit(arguments.strict and any(one.missed for one in outcomes))


if __name__ == "__main__":
    main()
