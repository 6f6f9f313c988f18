"""Time from launch to the first word, peak memory, and the CPU time of an idle engine."""

import argparse
import re
import subprocess
import sys
import time

from benchmarks.machine import MODEL, peak_megabytes, processor, spread

IDLE_SECONDS = 10


def launch(model: str) -> tuple[float, float, float]:
    """Seconds to the first byte of an answer, peak resident MB, and the weights' MB."""
    command = [sys.executable, "-m", "tokenmill", "run", model, "What is the meaning of life?"]
    command += ["--quantization", "q4", "--temperature", "0", "--max-tokens", "200"]
    start = time.perf_counter()
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    child.stdout.read(1)
    seconds = time.perf_counter() - start
    child.stdout.read()
    log = child.stderr.read().decode()
    peak = peak_megabytes(child)
    size, unit = re.search(r"parameters ([\d.]+) ([MG])B", log).groups()
    return seconds, peak, float(size) * (1000 if unit == "G" else 1)


def idle_cpu_seconds(model: str) -> float:
    # Imported late: a child's peak memory starts from its parent's.
    from tokenmill import Engine, EngineConfig

    with Engine(model, quantization="q4", engine_config=EngineConfig(verbose=False)) as engine:
        engine.completions.create(prompt="Hello", max_tokens=8)
        time.sleep(0.5)
        start = time.process_time()
        time.sleep(IDLE_SECONDS)
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    launch(arguments.model)  # Warms the packed cache.
    rounds = [launch(arguments.model) for _ in range(arguments.rounds)]
    print(f"{processor()}; {arguments.model} at q4; median and range of {len(rounds)} launches")
    print(f"First word after {spread([seconds for seconds, _, _ in rounds], 2)} s")
    print(f"Peak memory beyond the weights: {spread([peak - own for _, peak, own in rounds])} MB")
    idle = idle_cpu_seconds(arguments.model)
    print(f"CPU time while idle for {IDLE_SECONDS} s: {1000 * idle:.2f} ms")


if __name__ == "__main__":
    main()
