"""Decode and prefill rates beside llama.cpp's, over HTTP on the same files, in interleaved runs.

Each peer gets the better of its two attention settings in each row. A ratio is to the best peer.
"""

import argparse
import contextlib
import json
import random
import shlex
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp
from benchmarks.machine import processor, spread
from benchmarks.servers import Server, Setup, llama_server, random_prompt, tokenmill_server
from benchmarks.shapes import SHAPES, shape_gguf
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.loaders.sources.locate import locate
from tokenmill.loading.checkpoints import open_model
from tokenmill.workbench.profiling import step_bytes

OURS = "tokenmill"
ATTENTION_SETTINGS = ("on", "off")
MODELS = {
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
    "Granite 1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# A decode row that reads this share of the memory's bandwidth has met its target.
ENOUGH_OF_LIMIT = 0.9

Peers = dict[str, list[str]]
"""Each peer's server and its own flags. Without those, it is the llama.cpp that is built here."""
Rates = dict[str, list[float]]
"""By phase, a rate for each round."""


@dataclass(frozen=True)
class Trial:
    """Prompts are computed, and then continued from the cache. Either part may be a row."""

    model: str
    file_type: str
    prefill: int
    decode: int
    targets: dict[str, float]
    streams: int = 1
    is_avx2: bool = False

    @property
    def has_one_prompt(self) -> bool:
        """Such a prompt takes a peer minutes, so all rounds decode from the same."""
        return self.prefill > 4096

    def setup(self, threads: int) -> Setup:
        if self.model in SHAPES:
            file = shape_gguf(self.model)
        else:
            folder = locate(MODELS[self.model])
            file = llama_cpp.make_gguf(folder, self.file_type, pure=self.file_type == "Q4_0")
        window = 256 * ((self.prefill + self.decode) // 256 + 1)
        return Setup(file, threads, self.streams, window, self.is_avx2)

    def title(self, phase: str) -> str:
        work = f"prefill of {self.prefill:,}"
        if phase == "decode":
            work = (
                f"decode at {self.prefill:,} tokens"
                if self.streams == 1
                else f"decode, {self.streams} streams"
            )
        model = self.model + "'s shape" * (self.model in SHAPES)
        return f"{model} {self.file_type}, {work}{', both on AVX2' * self.is_avx2}"


TRIALS = {
    "large-prefill": Trial("1.7B", "Q4_K_M", 256, 1, {"prefill": 1.6}),
    "large-decode": Trial("1.7B", "Q4_K_M", 16, 32, {"decode": 1.6}),
    "codebook": Trial("1.7B", "IQ3_S", 16, 32, {"decode": 1.2}),
    "experts-prefill": Trial("Granite 1B-A400M", "Q4_K_M", 256, 1, {"prefill": 1.5}),
    "experts-decode": Trial("Granite 1B-A400M", "Q4_K_M", 16, 64, {"decode": 1.5}),
    "3b-prefill": Trial("SmolLM3-3B", "Q4_K_M", 256, 1, {"prefill": 1.6}),
    "3b-decode": Trial("SmolLM3-3B", "Q4_K_M", 16, 24, {"decode": 1.6}),
    "prefill": Trial("360M", "Q4_0", 512, 1, {"prefill": 2.0}),
    "decode": Trial("360M", "Q4_0", 16, 128, {"decode": 1.7}),
    "long": Trial("360M", "Q4_0", 4096, 48, {"prefill": 2.0, "decode": 3.0}),
    "streams": Trial("360M", "Q4_0", 16, 48, {"decode": 3.0}, streams=16),
    "q8": Trial("360M", "Q8_0", 16, 96, {"decode": 1.5}),
    "f16": Trial("360M", "F16", 16, 64, {"decode": 1.3}),
    "avx2-decode": Trial("360M", "Q4_0", 16, 128, {"decode": 1.3}, is_avx2=True),
    "avx2-prefill": Trial("360M", "Q4_0", 512, 1, {"prefill": 1.3}, is_avx2=True),
    **{name: Trial(name, "Q4_K_M", 8192, 16, {"prefill": 1.5, "decode": 1.5}) for name in SHAPES},
}
USUAL_TRIALS = [name for name, trial in TRIALS.items() if not trial.has_one_prompt]


def run_trial(
    trial: Trial, peers: Peers, settings: list[str], backend: CpuBackend, rounds: int
) -> Iterator[dict[str, Any]]:
    setup = trial.setup(backend.threads)
    if trial.is_avx2:  # Only the llama.cpp that is built here can be held to AVX2.
        peers = {name: command for name, command in peers.items() if not command}
    with contextlib.ExitStack() as stack:
        servers = {(OURS, ""): stack.enter_context(tokenmill_server(setup))}
        for name, command in peers.items():
            program, *flags = command or [None]
            for setting in settings:
                launch = llama_server(setup, setting, flags, program)
                servers[name, setting] = stack.enter_context(launch)
        measured, bandwidth = measure(trial, list(servers.values()), backend, rounds)

    for phase, target in trial.targets.items():
        by_server = {key: measured[server][phase] for key, server in servers.items()}
        rates = {OURS: by_server[OURS, ""]}
        for name in peers:
            rates[name] = max((by_server[name, s] for s in settings), key=statistics.median)
        best = max((rates[name] for name in peers), key=statistics.median)
        ratios = [own / theirs for own, theirs in zip(rates[OURS], best, strict=True)]
        row = {"work": trial.title(phase), "target": target, "rates": rates, "ratio": ratios}
        if phase == "decode" and trial.streams == 1:
            read = step_bytes(open_model(str(setup.file)), trial.prefill + trial.decode // 2)
            row["share_of_limit"] = statistics.median(rates[OURS]) * read / bandwidth
        yield row


def measure(
    trial: Trial, servers: list[Server], backend: CpuBackend, rounds: int
) -> tuple[dict[Server, Rates], float]:
    """Each server's rates, and the median bandwidth of memory between the rounds."""
    generator, bandwidths = random.Random(0), []
    rates: dict[Server, Rates] = {server: {"prefill": [], "decode": []} for server in servers}
    prompt = random_prompt(generator, trial.prefill)
    for server in servers:
        if trial.has_one_prompt:
            server.prefill_rate(random_prompt(generator, 16))  # Warms it up.
            rates[server]["prefill"].append(server.prefill_rate(prompt))
        else:
            server.rates(generator, trial.streams, 16, 4)
    order = deque(servers)
    for _ in range(rounds):
        for server in order:
            if trial.has_one_prompt:
                found = {"decode": server.decode_rate(prompt, trial.decode)}
            else:
                found = server.rates(generator, trial.streams, trial.prefill, trial.decode)
            for phase, rate in found.items():
                rates[server][phase].append(rate)
        order.rotate()
        bandwidths.append(backend.measure_bandwidth())
    return rates, statistics.median(bandwidths)


def as_line(row: dict[str, Any], engines: list[str]) -> str:
    cells = [row["work"]]
    for name in engines:
        rates = row["rates"].get(name)
        cells.append(spread(rates, int(max(rates) < 50)) if rates else "")
    share = row.get("share_of_limit", 0)
    is_missed = statistics.median(row["ratio"]) < row["target"] and share < ENOUGH_OF_LIMIT
    cells += [spread(row["ratio"], 2), f"{row['target']}{', missed' * is_missed}"]
    cells.append(f"{share:.0%}" if share else "")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=USUAL_TRIALS)
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="a further llama-server with its own flags, such as: ik 'PATH/llama-server -rtr'",
    )
    parser.add_argument(
        "--flash-attn", nargs="+", choices=ATTENTION_SETTINGS, default=ATTENTION_SETTINGS
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/versus_llama_cpp.json"))
    arguments = parser.parse_args()

    backend = CpuBackend(arguments.threads)
    llama_cpp.forget_build_from_another_processor(processor())
    peers: Peers = {"llama.cpp": []}
    peers |= {name: shlex.split(command) for name, command in arguments.peer}
    peer = f"llama.cpp of llama-cpp-python {llama_cpp.VERSION}"
    print(f"{processor()}; {backend.description}; {peer}")
    print(f"Tokens a second: the median and range of {arguments.rounds} interleaved rounds.\n")
    columns = ["Work", OURS, *peers, "Ratio", "Target", "Share of the limit"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    report = {"processor": processor(), "device": backend.description, "peer": peer, "rows": []}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        for row in run_trial(TRIALS[name], peers, arguments.flash_attn, backend, arguments.rounds):
            print(as_line(row, [OURS, *peers]), flush=True)
            report["rows"].append(row)
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
