"""The rows of `make bench` and the start-up time, beside another installation of tokenmill.

Both serve the same files over HTTP in interleaved rounds. A ratio above 1 favours this checkout.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import tables
from benchmarks.servers import Setup, tokenmill_server
from benchmarks.tables import spread
from benchmarks.versus_llama_cpp import TRIALS, USUAL_TRIALS, Trial

Installation = tuple[str, dict[str, str]]
"""An interpreter, and the variables that give it caches of its own."""


def interleaved(measures: list[Callable[[], object]], rounds: int) -> list[tuple]:
    """Each round's two results. The two sides take turns at going first."""
    results = []
    for number in range(rounds):
        order = (0, 1) if number % 2 else (1, 0)
        measured = {side: measures[side]() for side in order}
        results.append((measured[0], measured[1]))
    return results


def print_row(title: str, pairs: list[tuple[float, float]], are_seconds: bool = False) -> None:
    ratios = [other / own if are_seconds else own / other for own, other in pairs]
    sides = [spread(side, 2 if are_seconds else 1) for side in zip(*pairs, strict=True)]
    tables.row(title, *sides, spread(ratios, 2))


def compare_rates(trial: Trial, setup: Setup, sides: list[Installation], rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        rates = []
        for python, variables in sides:
            server = stack.enter_context(tokenmill_server(setup, python, variables))
            rates.append(partial(server.rates, random.Random(0), trial.streams))
            rates[-1](16, 4)
        for work in trial.works:
            results = interleaved([partial(own, work.prompt, work.output) for own in rates], rounds)
            pairs = [(own[work.phase], other[work.phase]) for own, other in results]
            print_row(trial.title(work), pairs)


def seconds_to_output(side: Installation, arguments: list[str]) -> float:
    python, variables = side
    start = time.perf_counter()
    with subprocess.Popen(
        [python, "-m", "tokenmill", *arguments],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as child:
        child.stdout.read(1)
        seconds = time.perf_counter() - start
        child.stdout.read()
    assert child.returncode == 0, f"{child.args} failed"
    return seconds


def compare_start_up(file: Path, sides: list[Installation], rounds: int) -> None:
    commands = {
        "Seconds to `--help`": ["--help"],
        "Seconds to the first word": ["run", str(file), "Hello", "--max-tokens", "4"],
    }
    for title, arguments in commands.items():
        measures = [partial(seconds_to_output, side, arguments) for side in sides]
        interleaved(measures, 1)  # Fills the caches of weights and bytecode.
        print_row(title, interleaved(measures, rounds), are_seconds=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of the other installation")
    parser.add_argument("--only", nargs="*", choices=USUAL_TRIALS, default=USUAL_TRIALS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--launches", type=int, default=15)
    arguments = parser.parse_args()

    tables.header("Work", "This checkout", "The other", "Ratio")
    with tempfile.TemporaryDirectory() as root:
        sides = [
            (python, {"TOKENMILL_HOME": f"{root}/{number}", "PYTHONDONTWRITEBYTECODE": ""})
            for number, python in enumerate((sys.executable, arguments.python))
        ]
        if arguments.launches:
            compare_start_up(TRIALS["q4"].setup(1).file, sides, arguments.launches)
        for name in arguments.only:
            trial = TRIALS[name]
            compare_rates(trial, trial.setup(arguments.threads), sides, arguments.rounds)


if __name__ == "__main__":
    main()
