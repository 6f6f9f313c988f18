"""What HTTP and a JSON schema cost in decoding, and how long a new prompt holds up a stream."""

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx

from benchmarks import tables
from benchmarks.machine import MODEL, WITHOUT_DRAFTS
from benchmarks.tables import spread
from tokenmill import Engine

DECODE_TOKENS = 128
LONG_PROMPT_TOKENS = 4000
STORY = {
    "messages": [{"role": "user", "content": "Write a long story about a lighthouse."}],
    "temperature": 0,
    "max_tokens": DECODE_TOKENS,
}
UNENDING_STORY = STORY | {"ignore_eos": True}
# One long string: nearly every token is sampled under a mask, so forced ones cannot flatter it.
ONE_STRING = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 2000}},
    "required": ["story"],
}
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
RECORDS = {
    "type": "array",
    "minItems": 40,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON)},
}


@contextlib.contextmanager
def server(model: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "tokenmill", "serve", model, "-q", "q4", "--port", "0"]
    command += ["--speculative-mode", "disable"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"listening on (\S+)", line) for line in process.stderr)
            url = next(filter(None, matches))[1]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with httpx.Client(base_url=f"{url}/v1", timeout=600, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def http_chunks(client: httpx.Client, body: dict) -> Iterator[dict]:
    with client.stream("POST", "chat/completions", json=body | {"stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def compare(
    label: str, ours: Callable[[], object], base: Callable[[], object], rounds: int
) -> None:
    """Each callable makes one whole request for DECODE_TOKENS, from a cached prompt."""
    rates: dict[Callable[[], object], list[float]] = {ours: [], base: []}
    for number in range(rounds + 1):
        for run in (ours, base) if number % 2 else (base, ours):
            start = time.perf_counter()
            run()
            if number > 0:
                rates[run].append(DECODE_TOKENS / (time.perf_counter() - start))
    ratios = tables.ratios(rates[ours], rates[base])
    tables.row(label, spread(rates[ours]), spread(rates[base]), spread(ratios, 2))


def compare_http(engine: Engine, client: httpx.Client, rounds: int) -> None:
    create = engine.chat.completions.create
    compare(
        "HTTP against Python, streamed",
        lambda: list(http_chunks(client, UNENDING_STORY)),
        lambda: list(create(**UNENDING_STORY, stream=True)),
        rounds,
    )
    compare(
        "HTTP against Python, whole",
        lambda: client.post("chat/completions", json=UNENDING_STORY).raise_for_status().json(),
        lambda: create(**UNENDING_STORY),
        rounds,
    )


def compare_schema(engine: Engine, label: str, schema: dict, rounds: int) -> None:
    create = engine.chat.completions.create
    options = STORY | {"response_format": {"type": "json_object", "schema": schema}}
    usage = create(**options).usage
    assert usage.completion_tokens == DECODE_TOKENS
    forced = usage.extra["jump_forward_tokens"]
    label = f"{label} ({forced} tokens forced) against no schema"
    compare(label, lambda: create(**options), lambda: create(**UNENDING_STORY), rounds)


def longest_pause(client: httpx.Client, generator: random.Random) -> float:
    """Seconds between two chunks of a stream, while a long prompt is computed beside it."""
    prompt = [generator.randrange(1000, 30000) for _ in range(LONG_PROMPT_TOKENS)]
    with ThreadPoolExecutor() as pool:
        chunks = http_chunks(client, UNENDING_STORY | {"max_tokens": 3000})
        next(chunks)
        arrivals = [time.perf_counter()]
        other = pool.submit(client.post, "completions", json={"prompt": prompt, "max_tokens": 1})
        while not other.done():
            next(chunks)
            arrivals.append(time.perf_counter())
        chunks.close()
    usage = other.result().raise_for_status().json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    return max(later - earlier for earlier, later in pairwise(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-prompts", type=int, default=1)
    arguments = parser.parse_args()

    with (
        Engine(arguments.model, quantization="q4", engine_config=WITHOUT_DRAFTS) as engine,
        server(arguments.model) as client,
    ):
        tables.header("Decoding", "Tokens/s", "The other's tokens/s", "Ratio")
        compare_http(engine, client, arguments.rounds)
        compare_schema(engine, "A schema of one long string", ONE_STRING, arguments.rounds)
        compare_schema(engine, "A schema of records", RECORDS, arguments.rounds)
        generator = random.Random(0)
        if pauses := [longest_pause(client, generator) for _ in range(arguments.long_prompts)]:
            tables.note(
                f"While a prompt of {LONG_PROMPT_TOKENS:,} tokens was computed, the longest pause "
                f"of a stream beside it was {spread(pauses, 2)} seconds."
            )


if __name__ == "__main__":
    main()
