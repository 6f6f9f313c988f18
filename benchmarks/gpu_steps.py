"""What a step on a GPU costs the host, measured without one: kernels and graphs are stubs.

It times whole steps of the engine, and counts the launches of a step for each family.
"""

import argparse
import gc
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import tables
from benchmarks.gpu import LLAMA_8B, MANY, Ours
from tests.conformance.test_replay import DECODERS, steps_of
from tests.support.families import FAMILIES
from tests.support.graphs import CountingRecorder, launches_kernel, stubbed_kernels
from tokenmill.backends.torch import backend, graphs
from tokenmill.backends.torch.executor import TorchExecutor
from tokenmill.backends.torch.target import Target
from tokenmill.backends.torch.weights import DeviceMatrix, DeviceWeights
from tokenmill.contracts.backend import Capacity
from tokenmill.loading.checkpoints import open_model

TARGET = Target(torch.device("cpu"), torch.bfloat16, uses_triton=True, replays=True)
# The sampler's few torch operations are not stubs, and over a real vocabulary the CPU would spend
# the GPU's time on them. The host's own work does not depend on the vocabulary.
SHAPE = LLAMA_8B | {"vocab_size": 512}
CONTEXT = 1000
PROMPT_TOKENS = 8000


class StubGraphs:
    def record(self, stretches):
        return [lambda: None for _ in stretches]


class TorchLaunches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        self.count += launches_kernel(function)
        return function(*arguments, **(named or {}))


def step_times(layers: int, steps: int) -> dict[str, list[tuple[float, float]]]:
    """Of steps with 64 sequences, of which one reads a prompt or all decode.

    Each has the CPU time of the engine's whole step, and the back end's part of that.
    """
    batches, times, random = [], {"mixed": [], "decode": []}, np.random.default_rng(0)
    in_back_end = []

    def timed(function):
        def call(*arguments):
            start = time.thread_time()
            result = function(*arguments)
            in_back_end.append(time.thread_time() - start)
            return result

        return call

    def submit(executor, batch, sampling, usual=TorchExecutor.submit):
        batches.append(batch)
        if not sampling.done():  # The sampler then starts within `set_result`.
            sampling.set_result = timed(sampling.set_result)
        return timed(timed(usual)(executor, batch, sampling))

    def add(length: int, tokens: int) -> None:
        engine.add(random.integers(1, SHAPE["vocab_size"], length).tolist(), tokens)

    with (
        stubbed_kernels(lambda variant: None),
        mock.patch.object(graphs, "recorder_for", return_value=StubGraphs()),
        mock.patch.object(backend, "DeviceWeights", partial(DeviceWeights, is_blank=True)),
        mock.patch.object(DeviceMatrix, "multiply", lambda own, x: x.new_zeros(len(x), own.rows)),
        mock.patch.object(TorchExecutor, "submit", submit),
        # No page is ever written, so the cache takes no memory.
        mock.patch.object(backend.TorchBackend, "available_memory", return_value=80 * 10**9),
    ):
        device, shape = backend.TorchBackend(TARGET, "stubs"), SHAPE | {"num_hidden_layers": layers}
        engine = Ours(shape, device, "q4", cached_tokens=MANY * 3 * CONTEXT)
        gc.freeze()  # As the server does.
        for _ in range(MANY - 1):
            add(CONTEXT, 2 * CONTEXT)
        while len(times["decode"]) < steps:
            if len(engine.core.scheduler.running) < MANY and not engine.core.scheduler.waiting:
                add(*((PROMPT_TOKENS, 1) if len(times["mixed"]) < steps else (1, CONTEXT)))
            in_back_end.clear()
            start = time.thread_time()
            engine.core.step()
            engine.core.take_updates()
            seconds, batch = time.thread_time() - start, batches[-1]
            if len(batch.past_lens) == MANY:
                kind = "mixed" if len(batch.tokens) > MANY else "decode"
                times[kind].append((seconds, sum(in_back_end)))
    return times


def launches_of(folder: Path) -> list[int]:
    """For a mixed step and a decode step: all launches, and those that are left to the host."""
    model, counts = open_model(str(folder)), []
    capacity = Capacity(rows=40, out_rows=4, pages=(12,) * len(model.plan.state))
    for has_graphs in (False, True):
        recorder, kernels = CountingRecorder().around(StubGraphs()), []
        with (
            stubbed_kernels(kernels.append),
            mock.patch.object(
                graphs, "recorder_for", return_value=recorder if has_graphs else None
            ),
        ):
            executor = backend.TorchBackend(TARGET, "stubs").load(
                model.plan, model.weights, capacity
            )
            for number, batch in enumerate(steps_of(model.plan)):
                before = len(kernels) + recorder.replays
                with TorchLaunches() as others:
                    executor.forward(batch)
                if number % 2:  # The first step of each shape is the one that is captured.
                    counts.append(others.count + len(kernels) + recorder.replays - before)
    return [len(model.plan.programs["main"].ops), *counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=SHAPE["num_hidden_layers"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument(
        "--families", nargs="*", help="count their launches too; without names, of all"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    tables.header(f"A step of {MANY} sequences", "The host's median ms", "The back end's part, ms")
    for kind, times in step_times(arguments.layers, arguments.steps).items():
        label = {"mixed": "Prefill and decoding", "decode": "Decoding only"}[kind]
        tables.row(label, *(f"{ms:.2f}" for ms in 1000 * np.median(times, axis=0)))
    if arguments.families is None:
        return
    by_host = ("Mixed, by the host", "Decode, by the host")
    tables.header("Family", "Operations", "Launches of a mixed step", "Of a decode step", *by_host)
    for name in arguments.families or DECODERS:
        with tempfile.TemporaryDirectory() as folder:
            tables.row(name, *launches_of(FAMILIES[name].make(Path(folder))))


if __name__ == "__main__":
    main()
