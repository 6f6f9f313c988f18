"""Tensor parallelism and pipeline stages beside one process, over HTTP, in interleaved rounds.

The pipeline's second stage lies in a network namespace of its own, which takes root to make.
"""

import argparse
import contextlib
import os
import random
import secrets
import subprocess
import sys
from collections.abc import Iterator

import psutil

from benchmarks import tables
from benchmarks.servers import Server, serving
from benchmarks.slow_link import slow_link
from benchmarks.tables import spread
from tests.support.namespaces import HEAD_ADDRESS, isolated, other_host
from tokenmill.loaders.sources.locate import locate

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LEADER, RELAY = (HEAD_ADDRESS, 7000), (HEAD_ADDRESS, 7001)
BITS_A_SECOND, DELAY = 1e9, 0.001
TOKENMILL = [sys.executable, "-m", "tokenmill"]


def serve(options: argparse.Namespace, streams: int, *flags: object) -> list[object]:
    command = [*TOKENMILL, "serve", options.folder, "--quantization", options.quantization]
    command += ["--max-num-sequence", streams, "--max-total-sequence-length", 2048]
    return [*command, "--speculative-mode", "disable", *flags]


def on_core(index: int) -> list[str]:
    return ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[index])]


def compare(
    base: Server, other: Server, options: argparse.Namespace, streams: int, target: float | None
) -> None:
    """The target is for the ratio of the decoding rates."""
    rounds = []
    for seed in range(options.rounds + 1):
        # Both get the same prompts, and take turns at going first.
        order = [base, other] if seed % 2 else [other, base]
        prompts = f"{streams} {seed}"
        rates = {
            server: server.rates(random.Random(prompts), streams, options.prompt, options.output)
            for server in order
        }
        rounds.append((rates[base], rates[other]))
    for work in ("decode", "prefill"):
        pairs = [(first[work], second[work]) for first, second in rounds[1:]]  # The first warms up.
        alone, split = zip(*pairs, strict=True)
        ratios = tables.ratios(split, alone)
        cell = tables.at_least(target, ratios) if target and work == "decode" else ""
        cells = spread(alone, 1), spread(split, 1), spread(ratios, 2), cell
        tables.row(f"{work.capitalize()}, {streams} at once", *cells)


def tensor(options: argparse.Namespace) -> None:
    tables.header("Work", "One process, tokens/s", "Two ranks", "Ratio", "Target")
    with (
        serving(serve(options, 1, "--threads", 2), {}) as alone,
        serving(serve(options, 1, "--threads", 1, "--tensor-parallel", 2), {}) as ranks,
    ):
        compare(alone, ranks, options, 1, target=0.9)


@contextlib.contextmanager
def two_stages(options: argparse.Namespace) -> Iterator[Server]:
    token = {"TOKENMILL_RANK_TOKEN": secrets.token_hex(16)}
    flags = ["--pipeline-parallel", 2, "--pipeline-parallel-address", "{}:{}".format(*LEADER)]
    with other_host() as there, slow_link(RELAY, LEADER, BITS_A_SECOND, DELAY):
        command = [*there, *on_core(1), *TOKENMILL, "rank", "{}:{}".format(*RELAY)]
        with (
            subprocess.Popen(command, env=os.environ | token),
            serving(
                [*on_core(0), *serve(options, max(options.streams), "--threads", 1, *flags)], token
            ) as server,
        ):
            yield server


def resident_weights() -> list[float]:
    """In MB, for each child in the order of their starts. The weights are its largest mapping."""
    children = [one for one in psutil.Process().children() if "tokenmill" in one.cmdline()]
    children.sort(key=lambda child: (child.create_time(), child.pid))
    return [max(one.rss for one in child.memory_maps(grouped=False)) / 1e6 for child in children]


def pipeline(options: argparse.Namespace) -> None:
    tables.header("Work", "One core, tokens/s", "Two stages", "Ratio", "Target")
    with (
        isolated(),
        serving([*on_core(0), *serve(options, max(options.streams), "--threads", 1)], {}) as alone,
        two_stages(options) as stages,
    ):
        whole, second, first = resident_weights()
        for streams in options.streams:
            compare(alone, stages, options, streams, target=1.6 if streams > 1 else None)
    tables.header("Process", "Resident weights, MB", "Share", "Target")
    tables.row("The whole model", f"{whole:,.0f}", "", "")
    for name, size in (("The first stage", first), ("The second stage", second)):
        tables.row(name, f"{size:,.0f}", f"{size / whole:.2f}", tables.at_most(0.6, [size / whole]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["tensor", "pipeline"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--prompt", type=int, default=16, help="Tokens in each prompt.")
    parser.add_argument("--output", type=int, default=32, help="Tokens in each reply.")
    parser.add_argument("--streams", type=int, nargs="+", default=[8, 1], help="For a pipeline.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.folder = locate(options.model)

    {"tensor": tensor, "pipeline": pipeline}[options.kind](options)


if __name__ == "__main__":
    main()
