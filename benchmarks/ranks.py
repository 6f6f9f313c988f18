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

from benchmarks.machine import processor, spread
from benchmarks.servers import Server, serving
from benchmarks.slow_link import slow_link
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


def compare(base: Server, other: Server, options: argparse.Namespace, streams: int) -> None:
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
        ratios = [second / first for first, second in pairs]
        print(f"| {work}, {streams} at once | {spread(alone, 1)} | {spread(split, 1)} ", end="")
        print(f"| {spread(ratios, 2)} |", flush=True)


def tensor(options: argparse.Namespace) -> None:
    print("| Work | One process of two threads, tokens/s | Two ranks of one | Ratio |")
    with (
        serving(serve(options, 1, "--threads", 2), {}) as alone,
        serving(serve(options, 1, "--threads", 1, "--tensor-parallel", 2), {}) as ranks,
    ):
        compare(alone, ranks, options, 1)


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


def resident_megabytes() -> list[tuple[float, float]]:
    """Of the weights, which are one mapping and the largest, and of the whole of each child."""
    children = [one for one in psutil.Process().children() if "tokenmill" in one.cmdline()]
    children.sort(key=lambda child: (child.create_time(), child.pid))
    mappings = [[one.rss / 1e6 for one in child.memory_maps(grouped=False)] for child in children]
    return [(max(sizes), sum(sizes)) for sizes in mappings]


def pipeline(options: argparse.Namespace) -> None:
    print("| Work | One core, tokens/s | Two stages of one core | Ratio |")
    with (
        isolated(),
        serving([*on_core(0), *serve(options, max(options.streams), "--threads", 1)], {}) as alone,
        two_stages(options) as stages,
    ):
        sizes = zip(("Alone", "Stage 1", "Stage 0"), resident_megabytes(), strict=True)
        for streams in options.streams:
            compare(alone, stages, options, streams)
    for name, (weights, whole) in sorted(sizes):
        print(f"{name}: {weights:.0f} MB of weights resident, in a process of {whole:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["tensor", "pipeline"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--prompt", type=int, default=16, help="Tokens in each prompt.")
    parser.add_argument("--output", type=int, default=32, help="Tokens in each reply.")
    parser.add_argument("--streams", type=int, nargs="+", default=[8, 1], help="For a pipeline.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    options.folder = locate(options.model)

    print(f"{options.model} at {options.quantization} on {processor()}")
    {"tensor": tensor, "pipeline": pipeline}[options.kind](options)


if __name__ == "__main__":
    main()
