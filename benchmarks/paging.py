"""A mixture of experts in a cgroup that holds only a part of its file, beside llama.cpp.

It needs the right to make a memory cgroup. Each server starts with nothing of its model cached, and
tokenmill packs the model within the limit too. llama.cpp runs without repacking, since repacked
weights cannot be paged. Replies are sampled, because a greedy one may loop over a few experts.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import llama_cpp, tables
from benchmarks.servers import Server, Setup, llama_server, tokenmill_server
from benchmarks.tables import spread
from tokenmill.loaders.sources.locate import locate
from tokenmill.system import host

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [
    "Here is a short history of the printing press.",
    "# Merges two sorted lists.\ndef merge(left, right):",
    "To bake a loaf of sourdough bread, you first",
    "The proof that there are infinitely many primes goes as follows.",
    "Il était une fois, dans un petit village,",
]


def own_cgroup() -> Path:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = {controller: group for _, controller, group in lines}
    controller = "memory" if "memory" in groups else ""  # Version 2 has one hierarchy.
    return Path("/sys/fs/cgroup", controller, groups[controller].lstrip("/"))


@contextlib.contextmanager
def limited(parent: Path, size: int) -> Iterator[tuple[str, ...]]:
    """Yields the start of a command that runs within so many bytes."""
    group = parent / f"tokenmill-bench-{os.getpid()}"
    group.mkdir()
    try:
        limits = [group / "memory.max", group / "memory.limit_in_bytes"]
        if (limit := next(filter(Path.exists, limits), None)) is None:
            sys.exit(f"{parent} gives its children no memory controller. Name another in --cgroup.")
        limit.write_text(str(size))
        for name in ("memory.swap.max", "memory.swappiness"):
            if (group / name).exists():
                (group / name).write_text("0")
        yield "sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")
    finally:
        group.rmdir()


def drop_from_cache(file: Path) -> None:
    """Pages that another group has cached would not count against the limit."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode(server: Server, prompt: str, tokens: int) -> tuple[float, float, float]:
    """Tokens a second, then for each token the MB that are read and the CPU time in ms."""
    process = psutil.Process(server.pid)

    def counters() -> tuple[float, float, float]:
        return time.perf_counter(), process.io_counters().read_bytes, sum(process.cpu_times()[:2])

    server.complete(prompt, 1)  # The next request finds the prompt in the cache.
    before = counters()
    server.complete(prompt, tokens)
    seconds, read, cpu = (end - start for start, end in zip(before, counters(), strict=True))
    return tokens / seconds, read / tokens / 1e6, 1000 * cpu / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help=f"a GGUF file; {MODEL} at Q4_K_M by default")
    parser.add_argument("--share", type=float, default=0.5, help="the limit over the file's size")
    parser.add_argument("--cgroup", type=Path, default=own_cgroup(), help="where to make the group")
    parser.add_argument("--threads", type=int, default=host.thread_budget().count)
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=3, help=f"at most {len(PROMPTS)}")
    arguments = parser.parse_args()
    file = arguments.file or llama_cpp.make_gguf(locate(MODEL), "Q4_K_M")
    size = file.stat().st_size
    limit = int(arguments.share * size)
    usual = Setup(file, arguments.threads, streams=1, window=256, is_avx2=False)

    tables.peer("llama.cpp", llama_cpp.DESCRIPTION)
    tables.note(f"The file has {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:,.0f} MB.")
    tables.header("Engine", "Tokens/s", "MB read a token", "CPU ms a token")
    for name in ("tokenmill", "llama.cpp"):
        drop_from_cache(file)
        with (
            tempfile.TemporaryDirectory(dir=llama_cpp.CACHE) as home,
            limited(arguments.cgroup, limit) as launcher,
        ):
            setup = replace(usual, launcher=launcher)
            if name == "tokenmill":
                launch = tokenmill_server(setup, variables={"TOKENMILL_HOME": home})
            else:
                launch = llama_server(setup, "on", options=["--no-repack"])
            with launch as server:
                server.complete("Hello", 4)
                prompts = PROMPTS[: arguments.prompts]
                results = [decode(server, prompt, arguments.tokens) for prompt in prompts]
        tables.row(name, *(spread(column, 1) for column in zip(*results, strict=True)))


if __name__ == "__main__":
    main()
