"""Decoding on two cores while another process keeps one of them busy, beside one thread."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import tables
from benchmarks.machine import MODEL, WITHOUT_DRAFTS
from benchmarks.tables import spread
from tokenmill import Engine
from tokenmill.system import host

TOKENS = 96


def rate(engine: Engine) -> float:
    start = time.perf_counter()
    engine.completions.create(prompt=[1], max_tokens=TOKENS, temperature=0, ignore_eos=True)
    return TOKENS / (time.perf_counter() - start)


def rate_beside_neighbour(engine: Engine, core: int) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            os.sched_setaffinity(neighbour.pid, [core])
            return rate(engine)
        finally:
            neighbour.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()

    by_core = {host.read_cores(Path("/"), [cpu]).pop(): cpu for cpu in os.sched_getaffinity(0)}
    if len(cores := sorted(by_core.values())[:2]) < 2:
        sys.exit("This needs two physical cores.")
    os.sched_setaffinity(0, cores)
    alone, pair = (
        Engine(MODEL, quantization="q4", threads=threads, engine_config=WITHOUT_DRAFTS)
        for threads in (1, 2)
    )
    rate(alone), rate(pair)
    rounds = [
        (rate(alone), rate_beside_neighbour(pair, cores[index % 2]))
        for index in range(arguments.rounds)
    ]
    one, two = zip(*rounds, strict=True)
    tables.header("One thread, tokens/s", "Two threads beside a busy process", "Ratio")
    tables.row(spread(one), spread(two), spread(tables.ratios(two, one), 2))


if __name__ == "__main__":
    main()
