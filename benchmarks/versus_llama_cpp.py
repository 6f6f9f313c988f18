"""Decode and prefill rates beside llama.cpp's, over HTTP on the same files, in interleaved runs.

llama.cpp gets the better of its two attention settings in each row.
"""

import argparse
import contextlib
import json
import random
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp
from benchmarks.machine import processor, spread
from benchmarks.servers import Setup, llama_server, tokenmill_server
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.loaders.sources.locate import locate
from tokenmill.loading.checkpoints import open_model
from tokenmill.workbench.profiling import step_bytes

ATTENTION_SETTINGS = ("on", "off")


@dataclass(frozen=True)
class Trial:
    """Prompts are computed, and then continued from the cache. Either part may be a row."""

    size: str
    file_type: str
    prefill: int
    decode: int
    targets: dict[str, float]
    streams: int = 1
    is_avx2: bool = False

    def setup(self, threads: int) -> Setup:
        model = locate(f"HuggingFaceTB/SmolLM2-{self.size}-Instruct")
        file = llama_cpp.make_gguf(model, self.file_type, pure=self.file_type == "Q4_0")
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
        return f"{self.size} {self.file_type}, {work}{', both on AVX2' * self.is_avx2}"


TRIALS = {
    "decode": Trial("360M", "Q4_0", 16, 128, {"decode": 2.0}),
    "q8": Trial("360M", "Q8_0", 16, 96, {"decode": 1.8}),
    "f16": Trial("360M", "F16", 16, 64, {"decode": 1.3}),
    "streams": Trial("360M", "Q4_0", 16, 48, {"decode": 3.0}, streams=16),
    "prefill": Trial("360M", "Q4_0", 512, 1, {"prefill": 2.3}),
    "long": Trial("360M", "Q4_0", 4096, 48, {"prefill": 2.5, "decode": 4.0}),
    "large-decode": Trial("1.7B", "Q4_K_M", 16, 32, {"decode": 1.7}),
    "large-prefill": Trial("1.7B", "Q4_K_M", 256, 1, {"prefill": 1.7}),
    "codebook": Trial("1.7B", "IQ3_S", 16, 32, {"decode": 1.0}),
    "avx2-decode": Trial("360M", "Q4_0", 16, 128, {"decode": 1.3}, is_avx2=True),
    "avx2-prefill": Trial("360M", "Q4_0", 512, 1, {"prefill": 1.3}, is_avx2=True),
}


def run_trial(trial: Trial, backend: CpuBackend, rounds: int) -> Iterator[dict[str, Any]]:
    setup = trial.setup(backend.threads)
    rates, bandwidth = measure(trial, setup, backend, rounds)
    for phase, target in trial.targets.items():
        by_server = {name: [own[phase] for own in results] for name, results in rates.items()}
        own = by_server.pop("tokenmill")
        best = max(by_server, key=lambda setting: statistics.median(by_server[setting]))
        row = {
            "work": trial.title(phase),
            "target": target,
            "tokenmill": own,
            "llama.cpp": by_server[best],
            "flash_attention": best,
            "ratio": [a / b for a, b in zip(own, by_server[best], strict=True)],
        }
        if phase == "decode" and trial.streams == 1:
            read = step_bytes(open_model(str(setup.file)), trial.prefill + trial.decode // 2)
            row["share_of_limit"] = statistics.median(own) * read / bandwidth
        yield row


def measure(
    trial: Trial, setup: Setup, backend: CpuBackend, rounds: int
) -> tuple[dict[str, list[dict[str, float]]], float]:
    """Each server's rates in each round, and the median bandwidth of memory between them."""
    generator, bandwidths = random.Random(0), []
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(llama_server(setup, name)) for name in ATTENTION_SETTINGS
        }
        servers["tokenmill"] = stack.enter_context(tokenmill_server(setup))
        for server in servers.values():
            server.rates(generator, trial.streams, 16, 4)
        rates: dict[str, list[dict[str, float]]] = {name: [] for name in servers}
        order = deque(servers)
        for _ in range(rounds):
            for name in order:
                rates[name].append(
                    servers[name].rates(generator, trial.streams, trial.prefill, trial.decode)
                )
            order.rotate()
            bandwidths.append(backend.measure_bandwidth())
    return rates, statistics.median(bandwidths)


def as_line(row: dict[str, Any]) -> str:
    rates = [spread(row[name], int(max(row[name]) < 50)) for name in ("tokenmill", "llama.cpp")]
    share = f"{row['share_of_limit']:.0%}" if "share_of_limit" in row else ""
    target = f"{row['target']}{', missed' * (statistics.median(row['ratio']) < row['target'])}"
    cells = [row["work"], *rates, spread(row["ratio"], 2), target, share]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/versus_llama_cpp.json"))
    arguments = parser.parse_args()

    backend = CpuBackend(arguments.threads)
    llama_cpp.forget_build_from_another_processor(processor())
    peer = f"llama.cpp of llama-cpp-python {llama_cpp.VERSION}"
    print(f"{processor()}; {backend.description}; {peer}")
    print(f"Tokens a second: the median and range of {arguments.rounds} interleaved rounds.\n")
    print(
        "| Work | tokenmill | llama.cpp | Ratio | Target | Share of the limit |\n"
        + "|---" * 6
        + "|"
    )
    report = {"processor": processor(), "device": backend.description, "peer": peer, "rows": []}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        for row in run_trial(TRIALS[name], backend, arguments.rounds):
            print(as_line(row), flush=True)
            report["rows"].append(row)
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
