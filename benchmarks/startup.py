"""Seconds from a launch to the first output, peak memory, and the CPU time of an idle engine."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks import tables
from benchmarks.machine import MODEL, peak_megabytes
from benchmarks.servers import serving
from benchmarks.tables import spread

_COMMAND = [sys.executable, "-m", "tokenmill"]


class Launch(NamedTuple):
    seconds_to_output: float
    peak_megabytes: float
    log: str


def launch(*arguments: str, variables: Mapping[str, str] | None = None) -> Launch:
    start = time.perf_counter()
    child = subprocess.Popen(
        [*_COMMAND, *arguments],
        env={**os.environ, **(variables or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    first = child.stdout.read(1)
    seconds = time.perf_counter() - start
    child.stdout.read()
    log = child.stderr.read().decode()
    assert first, log
    return Launch(seconds, peak_megabytes(child), log)


def alone(model: str, tokens: int) -> tuple[float, float]:
    """Seconds to the first word, and the peak of resident MB beyond the weights."""
    flags = ["-q", "q4", "--temperature", "0", "--max-tokens", str(tokens), "--no-server"]
    seconds, peak, log = launch("run", model, "What is the meaning of life?", *flags)
    size, unit = re.search(r"parameters ([\d.]+) ([MG])B", log).groups()
    return seconds, peak - float(size) * (1000 if unit == "G" else 1)


def through_server(model: str, rounds: int) -> list[float]:
    """Each round has a prompt of its own, so the server has cached only the template's opening."""
    seconds = []
    with tempfile.TemporaryDirectory() as home:
        variables = {"TOKENMILL_HOME": home, "TOKENMILL_NO_SERVER": "0"}
        with serving([*_COMMAND, "serve"], variables):
            for number in range(1 + rounds):  # The first one pulls and loads the model.
                prompt = f"Case {number}: why is the sky blue?"
                result = launch("run", model, prompt, "--max-tokens", "4", variables=variables)
                assert "runs on the server" in result.log, result.log
                seconds.append(result.seconds_to_output)
    return seconds[1:]


def idle_cpu_seconds(model: str, seconds: float) -> float:
    # Imported late: a child's peak memory starts from its parent's.
    from tokenmill import Engine, EngineConfig

    with Engine(model, quantization="q4", engine_config=EngineConfig(verbose=False)) as engine:
        engine.completions.create(prompt="Hello", max_tokens=8)
        time.sleep(0.5)
        start = time.process_time()
        time.sleep(seconds)
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--idle-seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, rounds = arguments.model, arguments.rounds

    alone(model, 1)  # Fills the packed cache.
    tables.header("Figure", "Measured", "Target")
    helps = [launch("--help").seconds_to_output for _ in range(3 * rounds)]
    tables.row("Seconds for `tokenmill --help`", spread(helps, 2), "")
    seconds, memory = zip(*(alone(model, arguments.tokens) for _ in range(rounds)), strict=True)
    tables.row("Seconds from `tokenmill run` to its first word", spread(seconds, 2), "")
    served = through_server(model, 3 * rounds)
    label = "The same, while a server has the model loaded"
    tables.row(label, spread(served, 2), tables.at_most(0.3, served))
    tables.row("Peak resident MB beyond the weights", spread(memory), "")
    idle = 1000 * idle_cpu_seconds(model, arguments.idle_seconds)
    label = f"CPU milliseconds of an engine that is idle for {arguments.idle_seconds:g} seconds"
    tables.row(label, f"{idle:.1f}", "")


if __name__ == "__main__":
    main()
