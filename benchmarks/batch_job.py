"""`tokenmill batch` beside the engine's own `batch()`, and across three kills.

It fails unless the killed job gives each row once, with the bits of the unbroken job and of the
engine. Both rates are of whole processes, so the command's includes its reading, sorting and
writing. The engine gets the command's settings, and its prompts sorted already. The rows are a few
tokens each, which is the worst case for the command's cost a row.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tables
from benchmarks.machine import peak_megabytes
from benchmarks.tables import spread

_TOPICS = ("books", "films", "songs", "games", "rivers", "cities", "birds", "trees")
_OPTIONS = {"max_tokens": 2, "ignore_eos": True, "logprobs": 0, "temperature": 1}
_LARGER_FILE = 20
_ENGINE = """
import json, sys
from tokenmill import Engine, EngineConfig
model, source, target, options = sys.argv[1:]
rows = sorted(map(json.loads, open(source)), key=lambda row: row["prompt"])
ids = [row.pop("id") for row in rows]
config = EngineConfig(mode="server", prefix_cache_max_num_recycling_seqs=32)
with Engine(model, quantization="q8", engine_config=config) as engine:
    replies = engine.completions.batch(rows, progress=False, **json.loads(options))
scores = [reply.choices[0].logprobs.token_logprobs for reply in replies]
json.dump(dict(zip(ids, scores)), open(target, "w"))
"""


def write_rows(path: Path, count: int) -> Path:
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            prompt = (
                f"Here is a long list of well-known {chance.choice(_TOPICS)} from all over the "
                f"world, with one on each line and a number ahead of it.\n{number:06}."
            )
            print(json.dumps({"id": str(number), "prompt": prompt, "seed": number}), file=file)
    return path


def start_job(model: str, source: Path, output: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "tokenmill", "batch", source, "-o", output, "-m", model]
    flags = ["-q", "q8", "--endpoint", "completions", "--options", json.dumps(_OPTIONS)]
    return subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL)


def kill_at(child: subprocess.Popen, output: Path, results: int) -> float:
    """Sends SIGKILL once the file has so many results. Returns the peak memory in MB."""
    while not output.exists() or output.read_bytes().count(b"\n") < results:
        assert child.poll() is None, "The job ended before it was killed. Give more --rows."
        time.sleep(0.05)
    child.kill()
    return os.wait4(child.pid, 0)[2].ru_maxrss * 1024 / 1e6


def timed(child: subprocess.Popen) -> tuple[float, float]:
    """Its seconds, and its peak memory in MB."""
    start = time.perf_counter()
    megabytes = peak_megabytes(child)
    return time.perf_counter() - start, megabytes


def choices_in(output: Path) -> Iterator[tuple[str, list]]:
    with output.open() as file:
        for result in map(json.loads, file):
            yield result["custom_id"], result["response"]["body"]["choices"]


def measure(model: str, count: int, folder: Path) -> None:
    source = write_rows(folder / "rows.jsonl", count)
    unbroken, killed, scores = (folder / name for name in ("unbroken", "killed", "scores"))
    # This goes first, since it also packs the weights if that has not been done.
    for quarter in (1, 2, 3):
        kill_at(start_job(model, source, killed), killed, count * quarter // 4)
    timed(start_job(model, source, killed))
    job_seconds, job_peak = timed(start_job(model, source, unbroken))
    command = [sys.executable, "-c", _ENGINE, model, source, scores, json.dumps(_OPTIONS)]
    engine_seconds, engine_peak = timed(subprocess.Popen(command, stderr=subprocess.DEVNULL))

    few = count // 10
    _, small_peak = timed(start_job(model, write_rows(folder / "few.jsonl", few), folder / "small"))
    many = write_rows(folder / "many.jsonl", _LARGER_FILE * count)
    large_peak = kill_at(start_job(model, many, folder / "large"), folder / "large", few)

    results = list(choices_in(killed))
    assert [name for name, _ in results] == list(map(str, range(count))), "Not each row once."
    assert results == list(choices_in(unbroken)), "The killed job has other bits."
    own = {name: choices[0]["logprobs"]["token_logprobs"] for name, choices in results}
    assert own == json.loads(scores.read_text()), "The engine has other bits."
    share = [engine_seconds / job_seconds]
    tables.header("Job", "Rows/s", "Share of `batch()`", "Target", "Peak MB")
    rate, peak = f"{count / engine_seconds:.0f}", f"{engine_peak:.0f}"
    tables.row(f"The engine's `batch()`, {count:,} rows", rate, "", "", peak)
    against = spread(share, 2), tables.at_least(0.95, share)
    rate, peak = f"{count / job_seconds:.0f}", f"{job_peak:.0f}"
    tables.row(f"`tokenmill batch`, {count:,} rows", rate, *against, peak)
    tables.row(f"`tokenmill batch`, {few:,} rows", "", "", "", f"{small_peak:.0f}")
    label = f"`tokenmill batch`, the first {few:,} of {_LARGER_FILE * count:,} rows"
    tables.row(label, "", "", "", f"{large_peak:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=4000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOKENMILL_DATA_HOME"] = folder
        measure(arguments.model, arguments.rows, Path(folder))


if __name__ == "__main__":
    main()
