"""Where a decode step's time goes, by `tokenmill bench`, for rows that are far from a target."""

import argparse

from benchmarks import tables
from benchmarks.versus_llama_cpp import TRIALS
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.loading.checkpoints import open_model
from tokenmill.workbench.profiling import Workload, profile

_LARGEST_PARTS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=TRIALS, default=["streams", "q8", "experts", "long"]
    )
    backend = CpuBackend()
    names = parser.parse_args().only
    tables.header("Work", "The operations that take longest", "Python")
    for trial in map(TRIALS.get, names):
        model, work = open_model(str(trial.setup(backend.threads).file)), trial.works[-1]
        workload = Workload(trial.streams, work.prompt, work.output, temperature=0)
        seconds = profile(model, backend, workload)["decode"]["seconds"]
        total, python = sum(seconds.values()), seconds.pop("Python")
        largest = sorted(seconds, key=seconds.get, reverse=True)[:_LARGEST_PARTS]
        parts = ", ".join(f"{name} {seconds[name] / total:.0%}" for name in largest)
        tables.row(trial.title(work), parts, f"{python / total:.1%}")


if __name__ == "__main__":
    main()
