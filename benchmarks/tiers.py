"""What the prefix cache on disk saves after a restart, and what writing to the tiers costs."""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import tables
from benchmarks.machine import MODEL
from benchmarks.tables import spread
from tokenmill import Engine, EngineConfig

CONVERSATION_TOKENS = 2000


def start(model: str, **config: object) -> Engine:
    return Engine(model, quantization="q4", engine_config=EngineConfig(verbose=False, **config))


def first_token_seconds(model: str, folder: str, question: str) -> float:
    with start(model, kv_cache_dir=folder) as engine:
        tokenizer = engine.tokenizer
        tokens = tokenizer.encode(topics["specialnames"])[:CONVERSATION_TOKENS]
        parts = [tokenizer.decode(tokens[at : at + 200]) for at in range(0, len(tokens), 200)]
        turns = [*parts, question]
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)
        ]
        begin = time.perf_counter()
        engine.chat.completions.create(messages=messages, max_tokens=1)
        return time.perf_counter() - begin


def forget_file_cache(folder: str) -> None:
    """So that the pages really come from the disk."""
    for path in Path(folder).rglob("*.page"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def traffic_seconds(engine: Engine, seed: int) -> float:
    generator = random.Random(seed)
    prompts = [generator.choices(range(1000, 30000), k=128) for _ in range(4)]
    begin = time.perf_counter()
    engine.completions.create(prompt=prompts, max_tokens=32, temperature=0, ignore_eos=True)
    return time.perf_counter() - begin


def compare_restarts(model: str, restarts: int) -> None:
    cold, warm = [], []
    for _ in range(restarts):
        with tempfile.TemporaryDirectory() as folder:
            cold.append(first_token_seconds(model, folder, "Sum that up."))
            forget_file_cache(folder)
            warm.append(first_token_seconds(model, folder, "What was said first?"))
    tables.row("Seconds to the first token, with nothing cached", spread(cold, 2))
    tables.row("Seconds to the first token, from the cache on disk", spread(warm, 2))
    tables.row("Times sooner from disk", spread(tables.ratios(cold, warm), 1))


def compare_throughput(model: str, rounds: int, url: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tiers = {"kv_cache_host_size": "200MB", "kv_cache_dir": folder, "kv_cache_url": url}
        with start(model) as plain, start(model, **tiers) as tiered:
            ratios = []
            for seed in range(rounds):
                order = (plain, tiered) if seed % 2 else (tiered, plain)
                seconds = {engine: traffic_seconds(engine, seed) for engine in order}
                ratios.append(seconds[plain] / seconds[tiered])
    names = "host memory, disk and Redis" if url else "host memory and disk"
    tables.row(f"Throughput while writing to {names}, over that without", spread(ratios, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kv-cache-url", help="Write to this Redis too.")
    arguments = parser.parse_args()

    tables.header("Figure", "Measured")
    if arguments.restarts:
        compare_restarts(arguments.model, arguments.restarts)
    compare_throughput(arguments.model, arguments.rounds, arguments.kv_cache_url)


if __name__ == "__main__":
    main()
