"""Seconds from the launch of `tokenmill run` to its first word, with and without a server.

Each round has a prompt of its own, so the server has only the template's opening in its cache.
The target is 0.3 s with the server up and the model loaded.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

from benchmarks.machine import processor, spread
from benchmarks.servers import serving

_COMMAND = [sys.executable, "-m", "tokenmill"]
_ROUNDS_WITHOUT_SERVER = 3


def seconds_to_first_word(
    model: str, number: int, variables: Mapping[str, str], *flags: str
) -> float:
    command = [*_COMMAND, "run", model, f"Case {number}: why is the sky blue?", "--max-tokens", "4"]
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, *flags],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout is not None
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        notices = process.communicate()[1].decode()
    assert (len(first), process.returncode) == (1, 0), notices
    assert ("runs on the server" in notices) != ("--no-server" in flags), notices
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    model, rounds = arguments.model, range(arguments.rounds)
    with tempfile.TemporaryDirectory() as home:
        variables = {"TOKENMILL_HOME": home, "TOKENMILL_NO_SERVER": "0"}
        with serving([*_COMMAND, "serve"], variables):
            seconds_to_first_word(model, -1, variables)  # This pulls and loads the model.
            served = [seconds_to_first_word(model, number, variables) for number in rounds]
        alone = [
            seconds_to_first_word(model, number, variables, "--no-server")
            for number in rounds[:_ROUNDS_WITHOUT_SERVER]
        ]
    print(f"{processor()}, {model}. Seconds to the first word: the median, then the range.")
    print(f"with the library's server: {spread(served, 3)}")
    print(f"with --no-server:          {spread(alone, 3)}")


if __name__ == "__main__":
    main()
