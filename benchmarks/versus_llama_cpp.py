"""Decode and prefill rates beside llama.cpp's, over HTTP on the same files, in interleaved runs.

Each peer gets the best of its settings in each row. A ratio is to the best peer.
"""

import argparse
import contextlib
import os
import random
import shlex
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks import llama_cpp, tables
from benchmarks.machine import processor
from benchmarks.servers import Server, Setup, ShortReplyError, llama_server, tokenmill_server
from benchmarks.shapes import SHAPES, shape_gguf
from benchmarks.tables import spread
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.loaders.sources.locate import locate
from tokenmill.loading.checkpoints import open_model
from tokenmill.workbench.profiling import step_bytes

OURS = "tokenmill"
ATTENTION_SETTINGS = ("on", "off")
MODELS = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
    "Granite 1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# A decode row that reads this share of the memory's bandwidth has met its target.
ENOUGH_OF_LIMIT = 0.9
# After the first round, a peer's setting leaves a row if it is below this share of the peer's best.
CLOSE_TO_BEST = 0.85
LARGEST_KEPT_BYTES = 2 * 10**9

Peers = dict[str, list[list[str]]]
"""Each peer's commands. An empty one stands for the llama.cpp that is built here."""
Launch = Callable[[], contextlib.AbstractContextManager[Server]]


@dataclass(frozen=True)
class Work:
    """A row of the table: a prompt's prefill, or else `output` tokens decoded after the prompt."""

    prompt: int
    target: float
    output: int = 0
    is_headline: bool = False

    @property
    def phase(self) -> str:
        return "decode" if self.output else "prefill"


@dataclass(frozen=True)
class Trial:
    """The rows that share a file and its servers."""

    model: str
    file_type: str
    works: tuple[Work, ...]
    streams: int = 1
    is_avx2: bool = False
    has_one_prompt: bool = False
    """Its prompt takes a peer up to minutes. So it is timed once, and all rounds decode from it."""

    def setup(self, threads: int) -> Setup:
        if self.model in SHAPES:
            file = shape_gguf(self.model)
        else:
            folder = locate(MODELS[self.model])
            file = llama_cpp.make_gguf(folder, self.file_type, pure=self.file_type == "Q4_0")
        longest = max(work.prompt + work.output for work in self.works)
        return Setup(file, threads, self.streams, 256 * ((longest + 1) // 256 + 1), self.is_avx2)

    def title(self, work: Work) -> str:
        if not work.output:
            what = f"prefill of {work.prompt:,} tokens"
        elif self.streams == 1:
            what = f"decode after {work.prompt:,} tokens"
        else:
            what = f"decode of {self.streams} streams"
        model = self.model + "'s shape" * (self.model in SHAPES)
        return f"{model} {self.file_type}, {what}{', both on AVX2' * self.is_avx2}"

    def resized(self, prompt: int | None, output: int | None) -> "Trial":
        works = (
            replace(
                work, prompt=prompt or work.prompt, output=work.output and (output or work.output)
            )
            for work in self.works
        )
        return replace(self, works=tuple(works))


TRIALS = {
    "1.7b": Trial(
        "SmolLM2-1.7B",
        "Q4_K_M",
        (Work(256, 1.6, is_headline=True), Work(16, 1.6, 32, is_headline=True)),
    ),
    "experts": Trial(
        "Granite 1B-A400M", "Q4_K_M", (Work(256, 1.5), Work(16, 1.5, 64, is_headline=True))
    ),
    "3b": Trial("SmolLM3-3B", "Q4_K_M", (Work(256, 1.6), Work(16, 1.6, 16))),
    "codebook": Trial("SmolLM2-1.7B", "IQ3_S", (Work(16, 1.2, 16),)),
    "q4": Trial("SmolLM2-360M", "Q4_0", (Work(512, 2.0), Work(16, 1.7, 64))),
    "streams": Trial("SmolLM2-360M", "Q4_0", (Work(16, 3.0, 32, is_headline=True),), streams=16),
    "long": Trial(
        "SmolLM2-360M", "Q4_0", (Work(4096, 2.0), Work(4096, 3.0, 32)), has_one_prompt=True
    ),
    "q8": Trial("SmolLM2-360M", "Q8_0", (Work(16, 1.5, 64, is_headline=True),)),
    "f16": Trial("SmolLM2-360M", "F16", (Work(16, 1.3, 48),)),
    "avx2": Trial("SmolLM2-360M", "Q4_0", (Work(512, 1.3), Work(16, 1.3, 128)), is_avx2=True),
    **{
        name: Trial(name, "Q4_K_M", (Work(2048, 1.5), Work(2048, 1.5, 16)), has_one_prompt=True)
        for name in SHAPES
    },
}
USUAL_TRIALS = [name for name, trial in TRIALS.items() if name not in SHAPES and not trial.is_avx2]


@dataclass
class Entrant:
    """An engine with one choice of its settings, and its rates in the rows that it is still in."""

    name: str
    server: Server
    stop: Callable[[], None]
    rates: dict[Work, list[float]] = field(default_factory=dict)
    generator: random.Random = field(default_factory=partial(random.Random, 0))
    cached_prompt: list[int] = field(default_factory=list)

    def run_first_round(self, trial: Trial) -> None:
        # This warms it up. A recurrent model could not decode from all of the cached prompt.
        self.server.rates(self.generator, trial.streams, 16, 0 if trial.has_one_prompt else 2)
        if trial.has_one_prompt:
            prefill, decode = trial.works
            self.cached_prompt, found = self.server.rates_of_one_prompt(
                self.generator, decode.prompt, decode.output
            )
            self.rates = {prefill: [found["prefill"]], decode: [found["decode"]]}
        else:
            self.rates = {work: [] for work in trial.works}
            self.run_round(trial)

    def run_round(self, trial: Trial) -> None:
        for work, rates in self.rates.items():
            if not trial.has_one_prompt:
                found = self.server.rates(self.generator, trial.streams, work.prompt, work.output)
                rates.append(found[work.phase])
            elif work.output:
                rates.append(self.server.decode_rate(self.cached_prompt, work.output))


@contextlib.contextmanager
def our_server(setup: Setup) -> Iterator[Server]:
    """The packed weights of a large file are not kept, since they would fill the disk."""
    with tempfile.TemporaryDirectory(dir=llama_cpp.CACHE) as home:
        is_large = setup.file.stat().st_size > LARGEST_KEPT_BYTES
        variables = {"TOKENMILL_HOME": home} if is_large else {}
        with tokenmill_server(setup, variables=variables) as server:
            yield server


def launches(setup: Setup, peers: Peers, settings: list[str]) -> Iterator[tuple[str, Launch]]:
    yield OURS, partial(our_server, setup)
    for name, commands in peers.items():
        for command in commands:
            program, *flags = command or [None]
            # Only the llama.cpp that is built here can be held to AVX2.
            if program and setup.is_avx2:
                continue
            for setting in settings:
                yield name, partial(llama_server, setup, setting, flags, program)


def drop_slow_settings(entrants: list[Entrant]) -> None:
    """Of one peer. This saves time, and the memory of servers that hold a copy of the weights."""
    for work in {work for entrant in entrants for work in entrant.rates}:
        rivals = [entrant for entrant in entrants if work in entrant.rates]
        best = max(entrant.rates[work][0] for entrant in rivals)
        for entrant in rivals:
            if entrant.rates[work][0] < CLOSE_TO_BEST * best:
                del entrant.rates[work]
    for entrant in entrants:
        if not entrant.rates:
            entrant.stop()


@contextlib.contextmanager
def left_out_if_unable(entrant: Entrant) -> Iterator[None]:
    """A peer's setting that keeps ending its replies early has no rate. The others still count."""
    try:
        yield
    except ShortReplyError:
        if entrant.name == OURS:
            raise
        print(f"A setting of {entrant.name} cannot finish its replies.", file=sys.stderr)
        entrant.rates.clear()
        entrant.stop()


def measure(
    trial: Trial, servers: Iterator[tuple[str, Launch]], backend: CpuBackend, rounds: int
) -> tuple[list[Entrant], float]:
    """The entrants with their rates, and the median bandwidth of memory between the rounds."""
    entrants: deque[Entrant] = deque()
    with contextlib.ExitStack() as stack:
        for name, launch in servers:
            own = stack.enter_context(contextlib.ExitStack())
            entrants.append(Entrant(name, own.enter_context(launch()), own.close))
            os.sync()  # Newly packed weights must not be written out while a server is timed.
            with left_out_if_unable(entrants[-1]):
                entrants[-1].run_first_round(trial)
            drop_slow_settings([entrant for entrant in entrants if entrant.name == name])
        bandwidths = [backend.measure_bandwidth()]
        for _ in range(rounds - 1):
            entrants.rotate()
            for entrant in entrants:
                with left_out_if_unable(entrant):
                    entrant.run_round(trial)
            bandwidths.append(backend.measure_bandwidth())
    return list(entrants), statistics.median(bandwidths)


def best_rates(entrants: list[Entrant], work: Work) -> dict[str, list[float]]:
    by_name = defaultdict(list)
    for entrant in entrants:
        if work in entrant.rates:
            by_name[entrant.name].append(entrant.rates[work])
    return {name: max(choices, key=statistics.median) for name, choices in by_name.items()}


def show(title: str, work: Work, rates: dict[str, list[float]], share: float | None) -> None:
    """`rates` has ours first, and an empty list for a peer that did not run."""
    ran = {name: own for name, own in rates.items() if own}
    best = max(ran.keys() - {OURS}, key=lambda name: statistics.median(ran[name]))
    leads = tables.ratios(rates[OURS], rates[best])
    target = tables.at_least(work.target, leads)
    # A share above the limit shows only that the probe of the bandwidth was too low.
    if share and ENOUGH_OF_LIMIT <= share <= 1:
        target = target.replace("missed", "or the memory limit")
    lead = statistics.median(leads)
    data = {"rates": ran, "share_of_limit": share, "lead": lead, "target": target}
    if work.is_headline:
        label = f"{title}, tokens/s"
        data["headline"] = tables.headline(label, rates[OURS], best, rates[best], lead, target)
    cells = [spread(own, int(max(own) < 50)) if own else "" for own in rates.values()]
    tables.row(title, *cells, spread(leads, 2), target, f"{share:.0%}" if share else "", **data)


def run_trial(
    trial: Trial, peers: Peers, settings: list[str], backend: CpuBackend, rounds: int
) -> None:
    setup = trial.setup(backend.threads)
    model = open_model(str(setup.file))
    entrants, bandwidth = measure(trial, launches(setup, peers, settings), backend, rounds)
    for work in trial.works:
        found, share = best_rates(entrants, work), None
        if work.output and trial.streams == 1:
            read = step_bytes(model, work.prompt + work.output // 2)
            share = statistics.median(found[OURS]) * read / bandwidth
        show(trial.title(work), work, {name: found.get(name, []) for name in (OURS, *peers)}, share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=USUAL_TRIALS)
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="a further llama-server with its own flags; a repeated name gets its best command",
    )
    parser.add_argument(
        "--flash-attn", nargs="+", choices=ATTENTION_SETTINGS, default=ATTENTION_SETTINGS
    )
    parser.add_argument("--prompt-tokens", type=int, help="in place of each row's own; at least 16")
    parser.add_argument("--output-tokens", type=int, help="in place of each row's own")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    backend = CpuBackend(arguments.threads)
    llama_cpp.forget_build_from_another_processor(processor())
    peers: Peers = {"llama.cpp": [[]]}
    for name, command in arguments.peer:
        peers.setdefault(name, []).append(shlex.split(command))
    tables.peer("llama.cpp", llama_cpp.DESCRIPTION)
    tables.header("Work", f"{OURS}, tokens/s", *peers, "Ratio", "Target", "Share of the limit")
    has_failed = False
    for name in arguments.only:
        trial = TRIALS[name].resized(arguments.prompt_tokens, arguments.output_tokens)
        try:
            run_trial(trial, peers, arguments.flash_attn, backend, arguments.rounds)
        except (Exception, SystemExit):  # The other files' rows are still wanted.
            traceback.print_exc()
            has_failed = True
            for work in trial.works:
                tables.row(trial.title(work), "failed", *[""] * (len(peers) + 3))
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
