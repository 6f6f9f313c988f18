"""Builds, checks and times tokenmill on a GPU host without a network, in under 8 minutes.

The host has Python, pip, a C++ compiler, CMake, torch, Triton, transformers, peft and pytest with
xdist and timeout. `gather` fetches the other wheels on a machine that has a network. This file
imports only the standard library, since it runs before anything is installed.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / ".gpu-wheels"
MOST_WHEEL_BYTES = 50_000_000
WITH_THEIR_DEPENDENCIES = ["pydantic>=2.12,<3", "cffi", "scikit-build-core>=0.11", "nanobind>=2.9"]
# These would bring NumPy or others that the host has.
ALONE = ["gguf>=0.17,<1", "llguidance>=1.9,<2", "webencodings", "wgpu>=0.33,<1", "rendercanvas"]
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 36))]
SECONDS = 470
# The checks are stopped in time to leave so much.
SECONDS_FOR_TIMINGS = 170
FEWEST_SECONDS = 20
# A stage that is out of time gets so long to write its report.
SECONDS_TO_STOP = 8


def gather(python: str, machine: str) -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--dest={WHEELS}", f"--python-version={python}", "--implementation=cp"]
    command += [f"--platform={platform}_{machine}" for platform in PLATFORMS]
    subprocess.run([*command, *WITH_THEIR_DEPENDENCIES], check=True)
    subprocess.run([*command, "--no-deps", *ALONE], check=True)
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS} has {size / 1e6:.1f} MB of wheels for Python {python}.")
    if size > MOST_WHEEL_BYTES:
        sys.exit(f"That is more than {MOST_WHEEL_BYTES / 1e6:.0f} MB.")


class Session:
    """Runs stages against one deadline, and rewrites report.json after each."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder = folder
        self.site = ROOT / "build/gpu-site"
        self.report = {}
        self._deadline = time.monotonic() + seconds - SECONDS_TO_STOP
        shutil.rmtree(self.site, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, arguments: list, spare: float = 0, **variables: str) -> bool:
        """Runs Python, and stops it when only `spare` seconds are left. Returns its success."""
        start = time.monotonic()
        seconds, result = self._deadline - spare - start, "no time"
        if seconds >= FEWEST_SECONDS:
            print(f"{name}, for at most {seconds:.0f} s", flush=True)
            result = self._run([sys.executable, *map(str, arguments)], seconds, variables)
        self.note(name, result=result, seconds=round(time.monotonic() - start, 1))
        return result == "passed"

    def note(self, name: str, **facts: object) -> None:
        self.report.setdefault(name, {}).update(facts)
        (self.folder / "report.json").write_text(json.dumps(self.report, indent=2))

    def check(self, name: str, device: str, arguments: list[str], spare: float = 0) -> bool:
        results = self.site / "results.xml"
        results.unlink(missing_ok=True)
        workers = min(12, len(os.sched_getaffinity(0)) - 1)
        command = ["-m", "pytest", "tests/conformance", "-q", "--tb=short", f"--junitxml={results}"]
        command += [f"--numprocesses={workers if workers > 1 else 0}", *arguments]
        has_passed = self.run(
            name, command, spare, TOKENMILL_TEST_DEVICE=device, OMP_NUM_THREADS="1"
        )
        if results.exists():
            self.note(name, **outcomes(results))
        return has_passed

    def _run(self, command: list[str], seconds: float, variables: dict[str, str]) -> str:
        own = {"PYTHONPATH": str(self.site), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        with (self.folder / "log.txt").open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | own | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            stop(process)


def stop(process: subprocess.Popen) -> None:
    if process.poll() is not None:
        return
    os.killpg(process.pid, signal.SIGINT)  # Upon that, pytest reports what it has run.
    try:
        process.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def outcomes(results: Path) -> dict:
    cases = [case for case in ElementTree.parse(results).iter("testcase") if case.get("name")]
    failures = {
        case.get("name"): problem.get("message", "")[:300]
        for case in cases
        for problem in (*case.iter("failure"), *case.iter("error"))
    }
    return {"tests": len(cases), "failures": failures}


def run(arguments: argparse.Namespace) -> bool:
    if not (wheels := sorted(WHEELS.glob("*.whl"))):
        sys.exit(f"{WHEELS} is empty. Run `make gpu-wheels` on a machine that has a network.")
    session, device = Session(arguments.out.resolve(), arguments.seconds), arguments.device
    install = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-cache-dir", "--upgrade"]
    install.append(f"--target={session.site}")
    if not session.run("wheels", [*install, *wheels]):
        return False
    if not session.run("build", [*install, "--no-build-isolation", "."]):
        return False
    chosen = ["-k", arguments.tests]
    has_passed = session.check("conformance", device, chosen, spare=SECONDS_FOR_TIMINGS)
    figures = session.folder / "figures.json"
    figures.unlink(missing_ok=True)
    timings = ["-m", "benchmarks.gpu", f"--device={device}", f"--json={figures}"]
    has_passed &= session.run("timings", timings + ["--small"] * arguments.small)
    if figures.exists():
        session.note("timings", **json.loads(figures.read_text()))
    # These take the time that is left. They are reported, but do not decide the result.
    session.check("conformance of every family", device, [*chosen, "-m", "slow"])
    session.check("conformance of WebGPU", "vulkan", [*chosen, "--maxfail=20"])
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    gathering, running = commands.add_parser("gather"), commands.add_parser("run")
    gathering.add_argument("--python", default="3.12", help="the version on the host")
    gathering.add_argument("--machine", default="x86_64")
    running.add_argument("--device", default="cuda")
    running.add_argument("--out", type=Path, default=ROOT / "build/gpu-report")
    running.add_argument("--seconds", type=float, default=SECONDS)
    running.add_argument("--tests", default="", help="only these, as for pytest's -k")
    running.add_argument("--small", action="store_true", help="time a tiny model, to rehearse")
    arguments = parser.parse_args()
    if arguments.command == "gather":
        gather(arguments.python, arguments.machine)
        return
    has_passed = run(arguments)
    print((arguments.out / "report.json").read_text())
    sys.exit(0 if has_passed else f"A stage has failed. See {arguments.out / 'log.txt'}.")


if __name__ == "__main__":
    main()
