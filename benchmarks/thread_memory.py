"""The memory that 64 threads take beyond that of 2, for steps at the end of long contexts.

On a machine with few cores some threads get no task, so not all scratch memory becomes resident.
"""

import argparse
import logging
import multiprocessing

import numpy as np

from benchmarks import tables
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import ADJUSTMENT, ROW_PARAMS, SamplingMetadata
from tokenmill.ir.arrays import indices
from tokenmill.ir.state import pages_for
from tokenmill.loading.checkpoints import open_model
from tokenmill.system.process_memory import resident_bytes

ROWS = 64


def memory_of_steps(name: str, threads: int, context: int) -> tuple[int, int]:
    """Resident and scratch bytes. All of the context lies in one page, to save its prefill."""
    logging.disable(logging.WARNING)  # That there are more threads than cores.
    model = open_model(name, "q8")
    plan, capacity = model.plan, Capacity(ROWS, ROWS, (1,) * len(model.plan.state))
    CpuBackend().load(plan, model.weights, capacity)  # Packing's memory is not to be counted.
    before = resident_bytes()
    backend = CpuBackend(threads)
    executor = backend.load(plan, model.weights, capacity)
    for rows in (1, ROWS):
        batch = Batch(
            tokens=indices(range(rows)),
            positions=indices(range(rows)),
            row_starts=indices([0, rows]),
            past_lens=indices([context - rows]),
            block_tables=(np.zeros((1, pages_for(context)), np.int32),) * len(plan.state),
            out_rows=indices(range(rows)),
            copies=np.zeros((0, 3), np.int32),
        )
        params = np.zeros(rows, ROW_PARAMS)
        params["given_token"], params["temperature"], params["top_p"] = -1, 1, 0.9
        executor.step(batch, SamplingMetadata(params, np.zeros(0, ADJUSTMENT)))
    return resident_bytes() - before, backend._device().scratch_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 16384, 131072])
    arguments = parser.parse_args()

    tables.header("Context", "More resident MB", "More MB of scratch memory", "Target")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for context in arguments.contexts:
            few, many = (
                fresh.apply(memory_of_steps, (arguments.model, threads, context))
                for threads in (2, 64)
            )
            resident, scratch = np.subtract(many, few) / 1e6
            target = tables.at_most(64, [max(resident, scratch)])
            tables.row(f"{context:,}", f"{resident:.0f}", f"{scratch:.0f}", target)


if __name__ == "__main__":
    main()
