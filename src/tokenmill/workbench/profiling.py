"""A model's rates on this machine, and where its time goes."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.packing import packed_size
from tokenmill.backends.cpu.state import page_bytes
from tokenmill.config.engine import EngineConfig
from tokenmill.contracts.backend import Footprint
from tokenmill.contracts.errors import ConfigError
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import EngineRequest, SamplingParams
from tokenmill.engine.core import CoreSettings, EngineCore
from tokenmill.ir.ops import Program
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.loading.opened import OpenedModel
from tokenmill.loading.sizing import size_engine
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Workload:
    streams: int
    input_tokens: int
    output_tokens: int
    temperature: float


def profile(model: OpenedModel, backend: CpuBackend, work: Workload) -> dict[str, Any]:
    """All the prompts are computed first, and then all the streams decode together."""
    bandwidth = backend.measure_bandwidth()  # First, while the model takes no memory.
    run = _Run(model, backend, work)
    run.prefill(min(work.input_tokens, _WARM_UP_TOKENS))
    run.core.reset()
    prefill = run.timed(
        lambda: run.prefill(work.input_tokens), lambda: run.core.counters.prefill_tokens
    )
    decode = run.timed(run.finish, lambda: run.core.counters.decode_tokens)
    read = step_bytes(model, work.input_tokens + work.output_tokens // 2)
    if work.streams == 1:
        decode["share_of_limit"] = decode["tokens_per_s"] * read / bandwidth
    return {
        "model": str(model.path),
        "formats": model.formats,
        "device": backend.description,
        "streams": work.streams,
        "memory_bytes_per_s": bandwidth,
        "bytes_a_step": read,
        "prefill": prefill,
        "decode": decode,
    }


def as_table(result: dict[str, Any]) -> str:
    prefill, decode = result["prefill"], result["decode"]
    lines = [
        f"{result['model']} ({result['formats']}) on {result['device']}",
        f"{'':14}{'prefill':>10}{'decode':>10}",
        f"{'tokens':14}{prefill['tokens']:>10}{decode['tokens']:>10}",
        f"{'tokens/s':14}{prefill['tokens_per_s']:>10.1f}{decode['tokens_per_s']:>10.1f}",
    ]
    for name in sorted(decode["seconds"], key=lambda name: -decode["seconds"][name]):
        shares = (
            phase["seconds"][name] / sum(phase["seconds"].values()) for phase in (prefill, decode)
        )
        lines.append(f"{name:14}" + "".join(f"{share:>10.1%}" for share in shares))
    if "share_of_limit" in decode:
        lines.append(
            f"Decoding reaches {decode['share_of_limit']:.0%} of the limit: a step reads "
            f"{result['bytes_a_step'] / 1e6:.0f} MB, "
            f"and memory gives {result['memory_bytes_per_s'] / 1e9:.1f} GB/s."
        )
    return "\n".join(lines)


class _Run:
    def __init__(self, model: OpenedModel, backend: CpuBackend, work: Workload) -> None:
        plan = self._plan = model.plan
        self._work = work
        self._random = random.Random(0)
        if plan.task != "generate" or plan.source is not None:
            raise ConfigError(
                f"bench times decoders that generate text, which {model.path} is not."
            )
        window = work.input_tokens + work.output_tokens + 1
        if window > plan.context_window:
            raise ConfigError(
                f"--input-tokens and --output-tokens must total less than {plan.context_window}."
            )
        config = EngineConfig(
            mode="server",
            max_num_sequence=work.streams,
            max_single_sequence_length=window,
            max_total_sequence_length=work.streams * (window + PAGE_TOKENS),
            prefill_mode="chunked",
        )

        def measure(limits: SchedulerLimits) -> Footprint:
            return backend.footprint(plan, model.weights, limits.capacity)

        smaller = model.weights.smaller_quantizations()
        sizing = size_engine(config, plan, backend.available_memory(), measure, smaller)
        if sizing.paging_note:
            logger.warning(sizing.paging_note)
        limits = sizing.limits
        self._executor = backend.load(plan, model.weights, sizing.capacity)
        tokenizer = Tokenizer(model.checkpoint.vocabulary.tokenizer)
        self.core = EngineCore(self._executor, tokenizer, CoreSettings(limits, window))

    def prefill(self, length: int) -> None:
        sampling = SamplingParams(
            {"temperature": self._work.temperature}, max_tokens=self._work.output_tokens + 1
        )
        for stream in range(self._work.streams):
            tokens = self._random.choices(range(self._plan.vocabulary_size), k=length)
            self.core.add(EngineRequest(str(stream), [Prompt(tokens)], sampling), time.monotonic())
        scheduler = self.core.scheduler
        while scheduler.waiting or not all(
            sequence.caught_up_once for sequence in scheduler.running
        ):
            self._step()

    def finish(self) -> None:
        while self.core.has_work:
            self._step()

    def timed(self, phase: Callable[[], None], counted: Callable[[], int]) -> dict[str, Any]:
        before, tokens = self._executor.seconds_by_operation(), counted()
        start = time.perf_counter()
        phase()
        total, tokens = time.perf_counter() - start, counted() - tokens
        seconds = {
            name: spent - before[name]
            for name, spent in self._executor.seconds_by_operation().items()
        }
        seconds["Python"] = total - sum(seconds.values())
        return {"tokens": tokens, "tokens_per_s": tokens / total, "seconds": seconds}

    def _step(self) -> None:
        self.core.step()
        for update in self.core.take_updates():
            if update.error is not None:
                raise update.error


def step_bytes(model: OpenedModel, context: int) -> int:
    """The bytes of weights and state that one decoding step reads after `context` tokens."""
    total = _bytes_read(model, model.plan.programs["main"])
    for group in model.plan.state:
        tokens = PAGE_TOKENS if group.kind == "recurrent" else min(context, group.window or context)
        total += page_bytes(group) * tokens // PAGE_TOKENS
    return total


def _bytes_read(model: OpenedModel, program: Program) -> int:
    """The bytes of weights that one token is multiplied by."""
    total = 0
    for name, times in (product for op in program.ops for product in op.products()):
        spec = model.plan.weights[name]
        parts = model.weights.parts(name if spec.members is None else spec.member(0)[0])
        total += times * sum(packed_size(p.format, p.rows, spec.columns or 0) for p in parts)
    return total
