"""Runs the benchmarks in turn, and writes their tables into docs/performance.md and README.md.

Each runs in a process of its own. The results are saved, and the pages are written, after each.
"""

import argparse
import contextlib
import datetime
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import llama_cpp, machine, pages
from benchmarks.pages import Result
from benchmarks.sections import SECTIONS
from benchmarks.tables import RECORDS_VARIABLE

ROOT = Path(__file__).parents[1]
_IK = "ik_llama.cpp"
_SECONDS_TO_STOP = 20


def commit() -> str:
    git = ["git", "-C", ROOT]
    changes = llama_cpp.run(*git, "status", "--porcelain", "src", "native", "benchmarks/*.py")
    name = llama_cpp.run(*git, "rev-parse", "--short", "HEAD").strip()
    return name + " with uncommitted changes" * bool(changes)


def environment() -> dict[str, str]:
    """OpenMP's variables would slow only the peers. A home of its own spares the user's cluster."""
    unwanted = ("OMP_", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    home = llama_cpp.CACHE / "home"
    return variables | {"TOKENMILL_HOME": str(home), "TOKENMILL_DATA_HOME": str(home / "data")}


def run(command: Sequence[str], limit: float | None) -> Result:
    """A benchmark that fails, or takes over `limit` seconds, keeps the records that it gave."""
    start = time.monotonic()
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as records:
        variables = environment() | {RECORDS_VARIABLE: records.name}
        child = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, start_new_session=True
        )
        try:
            outcome = "failed" if child.wait(limit) else "finished"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            stop(child)
        seconds = round(time.monotonic() - start)
        return {"outcome": outcome, "seconds": seconds, "records": list(map(json.loads, records))}


def stop(child: subprocess.Popen) -> None:
    """Ends its process group, lest a server disturb the next benchmark. SIGINT lets it stop Ray."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, number)
            child.wait(_SECONDS_TO_STOP)


def command_of(name: str, arguments: argparse.Namespace) -> list[str]:
    section = SECTIONS[name]
    module, *flags = shlex.split(section.command)
    if module == "versus_llama_cpp" and arguments.ik:
        program = shlex.quote(arguments.ik[0])
        flags += ["--peer", _IK, program, "--peer", _IK, f"{program} -rtr"]
    if module == "transcription" and arguments.faster_whisper:
        flags += ["--faster-whisper", arguments.faster_whisper]
    if module == "transcription" and arguments.whisper_cli:
        flags += ["--whisper-cli", arguments.whisper_cli]
    if arguments.rehearse:
        flags += shlex.split(section.rehearsal)
    return [sys.executable, "-m", f"benchmarks.{module}", *flags]


def measure(root: Path, results: dict[str, Result], arguments: argparse.Namespace) -> bool:
    """Returns whether each benchmark that started has finished."""
    deadline = time.monotonic() + 60 * arguments.minutes
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    origin = {"machine": machine.description(), "commit": commit(), "date": today}
    names = arguments.only or list(SECTIONS)
    measured = {}
    for name in names:
        expected, left = SECTIONS[name].seconds, deadline - time.monotonic()
        if expected > left:
            continue
        print(f"\n== {name}, for about {expected} s", flush=True)
        results.pop(name, None)
        pages.write(root, results)  # If this run is killed, the old table is already gone.
        command = command_of(name, arguments)
        result = run(command, min(left, 2 * expected + 30) if math.isfinite(left) else None)
        if _IK in command:
            result["records"].append({"peer": _IK, "version": f"commit {arguments.ik[1]}"})
        results[name] = measured[name] = origin | result
        pages.write(root, results)
        print(f"\n== {name} {result['outcome']} after {result['seconds']} s", flush=True)
    summarize(names, measured)
    return all(result["outcome"] == "finished" for result in measured.values())


def summarize(names: Sequence[str], results: Mapping[str, Result]) -> None:
    print(f"\n{'Section':22}{'Expected':>9}{'Seconds':>9}  Outcome")
    for name in names:
        result = results.get(name, {"seconds": "", "outcome": "left out, for lack of time"})
        print(f"{name:22}{SECTIONS[name].seconds:>9}{result['seconds']:>9}  {result['outcome']}")


def copy_for_rehearsal() -> Path:
    root = ROOT / "build" / "rehearsal"
    for path in (pages.PAGE, pages.README):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / path, root / path)
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTIONS,
        metavar="SECTION",
        help=f"measure these again, and keep the others' results: {', '.join(SECTIONS)}",
    )
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="leave out the sections that do not fit"
    )
    parser.add_argument("--redraw", action="store_true", help="only write the saved results")
    parser.add_argument(
        "--rehearse", action="store_true", help="at the smallest sizes, into build/rehearsal"
    )
    parser.add_argument("--ik", nargs=2, metavar=("LLAMA_SERVER", "COMMIT"), help=f"of {_IK}")
    parser.add_argument("--faster-whisper", help="where `pip install --target` has put it")
    parser.add_argument("--whisper-cli", help="whisper.cpp's program")
    arguments = parser.parse_args()
    for path in (*(arguments.ik or ())[:1], arguments.faster_whisper, arguments.whisper_cli):
        if path and not Path(ROOT, path).exists():
            parser.error(f"{path} does not exist")

    # A shell's background job ignores SIGINT, and the benchmarks would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    root = copy_for_rehearsal() if arguments.rehearse else ROOT
    results = pages.saved_results(root) if arguments.only or arguments.redraw else {}
    if arguments.redraw:
        pages.write(root, results)
    elif not measure(root, results, arguments):
        sys.exit("A benchmark did not finish. Its section of the page says so.")


if __name__ == "__main__":
    main()
