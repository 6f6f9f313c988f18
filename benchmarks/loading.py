"""Seconds from launch to a first token, and two servers' memory, beside llama.cpp's.

The model's file is in the page cache. A first load starts with an empty TOKENMILL_HOME.
llama.cpp repacks its weights, as it does by default.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks import llama_cpp
from benchmarks.machine import processor, spread
from benchmarks.servers import Server, Setup, llama_server, tokenmill_server
from tokenmill.loaders.files import read_blocks
from tokenmill.loaders.sources.locate import locate
from tokenmill.system import host

Launch = Callable[[], contextlib.AbstractContextManager[Server]]


def seconds_to_load(launch: Launch) -> tuple[float, float]:
    """On the clock, and of CPU time."""
    start = time.perf_counter()
    with launch() as server:
        server.complete("Hello", 1)
        return time.perf_counter() - start, sum(psutil.Process(server.pid).cpu_times()[:2])


def memory_of_two(launch: Launch) -> int:
    """The proportional set size counts a shared page once."""
    with launch() as first, launch() as second:
        for server in (first, second):
            server.complete("Hello", 8)
        return sum(psutil.Process(one.pid).memory_full_info().pss for one in (first, second))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="a GGUF file; SmolLM3-3B at Q4_K_M by default")
    parser.add_argument("--threads", type=int, default=host.thread_budget().count)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    file = arguments.file or llama_cpp.make_gguf(locate("HuggingFaceTB/SmolLM3-3B"), "Q4_K_M")
    size = sum(map(len, read_blocks(file)))
    setup = Setup(file, arguments.threads, streams=1, window=2048, is_avx2=False)
    peer = partial(llama_server, setup, "on")

    def ours(home: str) -> Launch:
        return partial(tokenmill_server, setup, variables={"TOKENMILL_HOME": home})

    loads, memory = defaultdict(list), {}
    for number in range(arguments.rounds):
        loads["llama.cpp"].append(seconds_to_load(peer))
        with tempfile.TemporaryDirectory(dir=llama_cpp.CACHE) as home:  # /tmp may be in memory.
            loads["tokenmill, first"].append(seconds_to_load(ours(home)))
            loads["tokenmill, later"].append(seconds_to_load(ours(home)))
            if number == 0:
                memory = {"llama.cpp": memory_of_two(peer), "tokenmill": memory_of_two(ours(home))}

    print(f"{processor()}; {setup.threads} threads; {file.name}, {size / 1e6:.0f} MB\n")
    print("| Load | Seconds | Ratio to llama.cpp | CPU seconds |\n|---|---|---|---|")
    usual = statistics.median(wall for wall, _ in loads["llama.cpp"])
    for name, times in loads.items():
        wall, cpu = zip(*times, strict=True)
        ratio = statistics.median(wall) / usual
        print(f"| {name} | {spread(wall, 2)} | {ratio:.2f} | {spread(cpu, 2)} |")
    print("\n| Two servers | MB | Times the file |\n|---|---|---|")
    for name, used in memory.items():
        print(f"| {name} | {used / 1e6:.0f} | {used / size:.2f} |")


if __name__ == "__main__":
    main()
