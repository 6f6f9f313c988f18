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

from benchmarks import llama_cpp, tables
from benchmarks.servers import Server, Setup, llama_server, tokenmill_server
from benchmarks.tables import spread
from tokenmill.loaders.files import read_blocks
from tokenmill.loaders.sources.locate import locate
from tokenmill.system import host

Launch = Callable[[], contextlib.AbstractContextManager[Server]]


def seconds_to_load(launch: Launch) -> float:
    start = time.perf_counter()
    with launch() as server:
        server.complete("Hello", 1)
        return time.perf_counter() - start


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
            loads["first"].append(seconds_to_load(ours(home)))
            loads["later"].append(seconds_to_load(ours(home)))
            if number == 0:
                memory = {"llama.cpp": memory_of_two(peer), "tokenmill": memory_of_two(ours(home))}

    tables.peer("llama.cpp", llama_cpp.DESCRIPTION)
    tables.header("Figure", "tokenmill", "llama.cpp", "Ratio", "Target")
    theirs = loads["llama.cpp"]
    for name, target in (("first", 1), ("later", 2)):
        leads = tables.ratios(theirs, loads[name])
        cell = tables.at_least(target, leads)
        work = f"{arguments.file or 'SmolLM3-3B Q4_K_M'}, a {name} load, seconds"
        lead = statistics.median(leads)
        headline = tables.headline(work, loads[name], "llama.cpp", theirs, lead, cell)
        cells = spread(loads[name], 1), spread(theirs, 1), spread(leads, 2), cell
        tables.row(
            f"A {name} load, seconds", *cells, headline=headline if name == "first" else None
        )
    own, other = (memory[name] / size for name in ("tokenmill", "llama.cpp"))
    label = "The memory of two servers, over the file's size"
    tables.row(label, f"{own:.2f}", f"{other:.2f}", "", tables.at_most(1.5, [own]))


if __name__ == "__main__":
    main()
