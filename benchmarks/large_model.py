"""Scheduling at the scale of a 70B model, with a stand-in executor on a simulated clock.

The engine is the real one, from its queue to its detokenizer. The stand-in computes nothing, and
moves the clock on by what Llama 3 70B would take. So the rates are exact, and only Python's time
for a step is measured, as this thread's CPU time.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import tokenizers

from benchmarks import tables
from benchmarks.scaling import VOCABULARY, make_model
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import EngineRequest, SamplingParams
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.engine import core, steps
from tokenmill.engine.speculation import catch_up, speculator
from tokenmill.engine.speculation.lookup import LookupDrafter
from tokenmill.engine.speculation.small_model import SmallModelDrafter
from tokenmill.ir.state import StateGroup, pages_for
from tokenmill.scheduler.groups import GroupLimits
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.text.tokenizer import Tokenizer

WINDOW = 131_072
LIMITS = SchedulerLimits(256, 512, (GroupLimits(StateGroup("full"), 256 * pages_for(WINDOW)),))
# Two sockets of a large server.
BYTES_A_SECOND, FLOPS = 400e9, 10e12
# The first tokens of the vocabulary are single bytes, which real text seldom has.
FIRST_WORD = 300


@dataclass(frozen=True)
class Costs:
    """A dense model with 4-bit weights and a 16-bit KV cache."""

    parameters: float
    layers: int
    width: int
    kv_width: int

    def seconds(self, batch: Batch) -> float:
        rows = np.diff(batch.row_starts).astype(float)
        pairs = rows @ (batch.past_lens + rows / 2)
        flops = 2 * self.parameters * rows.sum() + 4 * self.layers * self.width * pairs
        read = 0.56 * self.parameters + 4.0 * self.layers * self.kv_width * batch.past_lens.sum()
        return float(flops / FLOPS + read / BYTES_A_SECOND)


LLAMA_70B, LLAMA_8B = Costs(70e9, 80, 8192, 1024), Costs(8e9, 32, 4096, 1024)
LLAMA_1B = Costs(1.2e9, 16, 2048, 512)


class Clock:
    """Takes the place of the module `time`."""

    now = 1.0

    def monotonic(self) -> float:
        return self.now

    perf_counter = monotonic


class StandInExecutor:
    """Its token depends only on the position. A drafter's is right with the chance `accuracy`."""

    _TEXT = np.random.default_rng(0).integers(FIRST_WORD, VOCABULARY, WINDOW + 64)

    def __init__(self, clock: Clock, costs: Costs, accuracy: float = 1.0) -> None:
        self._clock, self._costs = clock, costs
        is_right = np.random.default_rng(1).random(len(self._TEXT)) < accuracy
        self._text = np.where(is_right, self._TEXT, FIRST_WORD - 1)
        self.own_seconds = 0.0

    def forward(self, batch: Batch) -> None:
        self._clock.now += self._costs.seconds(batch)

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        start = time.thread_time()
        self.forward(batch)
        result = sampling.empty_result()
        result["token"][:, 0] = self._text[batch.positions[batch.out_rows]]
        result["logprob"][:, 0] = -0.3
        self.own_seconds += time.thread_time() - start
        return result


class Simulation:
    def __init__(
        self, clock: Clock, tokenizer: Tokenizer, drafts: speculator.Speculator | None = None
    ) -> None:
        self.clock, self.executor = clock, StandInExecutor(clock, LLAMA_70B)
        settings = core.CoreSettings(LIMITS, WINDOW)
        self.core = core.EngineCore(self.executor, tokenizer, settings, drafts)
        self._random = random.Random(0)
        self._requests = 0

    def add(self, length: int, max_tokens: int | None = None, is_cached: bool = False) -> None:
        """A prompt that `is_cached` is put into the prefix cache first, at no cost."""
        self._requests += 1
        tokens = self._random.choices(range(FIRST_WORD, VOCABULARY), k=min(length, 997))
        tokens = (tokens * (length // len(tokens) + 1))[:length]
        sampling = SamplingParams(max_tokens=max_tokens)
        request = EngineRequest(str(self._requests), [Prompt(tokens)], sampling)
        self.core.add(request, self.clock.now)
        if is_cached:
            scheduler = self.core.scheduler
            sequence = scheduler.waiting.latest
            scheduler._admit(sequence, 0)
            sequence.computed = length - 1
            scheduler.groups[0].advance(sequence)

    def step(self) -> float:
        """Returns Python's seconds."""
        start = time.thread_time() - self.executor.own_seconds
        self.core.step()
        self.core.take_updates()
        return time.thread_time() - self.executor.own_seconds - start

    def run(self) -> float:
        """Returns the simulated seconds until all requests have ended."""
        start = self.clock.now
        while self.core.has_work:
            self.step()
        return self.clock.now - start

    def add_streams(self, count: int, longest: int) -> None:
        """Their contexts are spread evenly up to `longest`, with room for their replies."""
        for number in range(count):
            self.add(max(16, longest * (number + 1) // count - 2048), is_cached=True)
        for _ in range(3):
            self.step()


@contextlib.contextmanager
def simulated_time() -> Iterator[Clock]:
    clock = Clock()
    with contextlib.ExitStack() as stack:
        for module in (core, steps, speculator, catch_up):
            stack.enter_context(patch.object(module, "time", clock))
        yield clock


def prefill_seconds(simulation: Simulation, length: int) -> float:
    start, finished = simulation.clock.now, simulation.core.counters.finished_requests
    simulation.add(length, max_tokens=1)
    while simulation.core.counters.finished_requests == finished:
        simulation.step()
    return simulation.clock.now - start


def prefill_share(tokenizer: Tokenizer, streams: int, longest: int, length: int) -> float:
    """A prompt's rate beside streams, as a share of its rate alone."""
    with simulated_time() as clock:
        alone = prefill_seconds(Simulation(clock, tokenizer), length)
        busy = Simulation(clock, tokenizer)
        busy.add_streams(streams, longest)
        return alone / prefill_seconds(busy, length)


def python_seconds(tokenizer: Tokenizer, longest: int, looks_up: bool) -> list[float]:
    """For steps of 256 streams, without handing their updates to the callers."""
    drafts = speculator.Speculator(LookupDrafter(2**20), None) if looks_up else None
    with simulated_time() as clock:
        simulation = Simulation(clock, tokenizer, drafts)
        simulation.add_streams(256, longest)
        return [simulation.step() for _ in range(300)][100:]


def speedup(
    tokenizer: Tokenizer,
    drafter: Costs,
    accuracy: float,
    streams: int,
    length: int,
    reply: int,
    is_cached: bool,
) -> float:
    """Of a draft model, on whole requests. A cached prompt is cached for the target alone."""
    seconds = []
    with simulated_time() as clock:
        plan = SimpleNamespace(state=[None], context_window=WINDOW, vocabulary_size=VOCABULARY)
        executor = StandInExecutor(clock, drafter, accuracy)
        model = SmallModelDrafter(executor, plan, plan, LIMITS)
        for drafts in (None, speculator.Speculator(None, model)):
            simulation = Simulation(clock, tokenizer, drafts)
            for _ in range(streams):
                simulation.add(length - reply, reply, is_cached)
            seconds.append(simulation.run())
    return seconds[0] / seconds[1]


def stand_in_tokenizer() -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder))
        return Tokenizer(tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"))


def print_prefill(tokenizer: Tokenizer, longest: int) -> None:
    tables.header("Streams", "Their longest context", "Prompt", "Share of its rate alone", "Target")
    for streams, context in ((1, 4096), (16, 16384), (255, 4096), (255, longest)):
        for length in (longest // 8, longest - 1) if streams == 1 else (longest // 2,):
            share = prefill_share(tokenizer, streams, context, length)
            cells = f"{context:,}", f"{length:,}", f"{share:.2f}", tables.at_least(0.7, [share])
            tables.row(streams, *cells)


def print_python(tokenizer: Tokenizer, longest: int) -> None:
    tables.header(
        "Longest of 256 contexts", "Drafts", "Python's median ms a step", "Mean", "Target"
    )
    for context in (4096, longest):
        for looks_up in (False, True) if context < longest else (True,):
            seconds = python_seconds(tokenizer, context, looks_up)
            median, mean = 1000 * statistics.median(seconds), 1000 * statistics.mean(seconds)
            name = "lookup" if looks_up else "none"
            cells = f"{median:.2f}", f"{mean:.2f}", tables.at_most(2, [median])
            tables.row(f"{context:,}", name, *cells)


def print_speculation(tokenizer: Tokenizer, longest: int) -> None:
    gains = ("Gain with a 1B draft model", "With 8B", "With a 1B that is always wrong")
    tables.header("Streams", "Context", "Reply", "Prompt", *gains, "Target")
    drafters = [(LLAMA_1B, 0.8), (LLAMA_8B, 0.8), (LLAMA_1B, 0.0)]
    loads = [(1, 640, 512, False), (1, 8192, 512, False), (1, longest, 512, False)]
    loads += [(1, 8192, 32, True), (1, longest, 512, True), (16, 4096, 64, True)]
    for load in [*loads, (256, longest // 16, 32, True)]:
        ratios = [speedup(tokenizer, *drafter, *load) for drafter in drafters]
        sizes = [*(f"{size:,}" for size in load[:3]), "cached" if load[3] else "new"]
        cells = [f"{ratio:.2f}" for ratio in ratios]
        tables.row(*sizes, *cells, tables.at_least(0.95, [min(ratios)]))


TABLES = {"prefill": print_prefill, "python": print_python, "speculation": print_speculation}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES)
    parser.add_argument("--context", type=int, default=WINDOW, help="the longest, in tokens")
    arguments = parser.parse_args()
    tokenizer = stand_in_tokenizer()
    for name in [arguments.only] if arguments.only else TABLES:
        TABLES[name](tokenizer, arguments.context)


if __name__ == "__main__":
    main()
