"""Opens a torch device, finds what a model needs on it, and loads it."""

import importlib.util
import logging
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import torch

from tokenmill.backends.gpu_layout import weight_bytes
from tokenmill.backends.torch import sampling
from tokenmill.backends.torch.executor import TorchExecutor
from tokenmill.backends.torch.fusion import varies_with_batch
from tokenmill.backends.torch.host_experts import blank_experts
from tokenmill.backends.torch.plain import OPERATIONS
from tokenmill.backends.torch.state import page_bytes
from tokenmill.backends.torch.target import Fp8, Target, capture_lock, out_of_memory_as
from tokenmill.backends.torch.weights import DeviceWeights
from tokenmill.contracts.backend import Capacity, Footprint, Peers, RunExperts, WeightSource
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops import NUMPY_TYPES
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.input import inputs_of
from tokenmill.ir.passes import assign_buffers
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import pages_for
from tokenmill.system import hardware, host

logger = logging.getLogger(__name__)

# A slab of converted weights, and plain attention's scores.
_WORKING_BYTES = 256_000_000
_OLDEST_FOR_TRITON = (8, 0)
_OLDEST_FOR_FP8 = (8, 9)
# The AMD GPUs that have matrix instructions for bfloat16: CDNA 2 and RDNA 3, or later.
_AMD_FOR_TRITON = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
# A card with at least so many bytes takes so many prompt tokens in a step.
_CHUNK_TOKENS = ((60e9, 8192), (15e9, 2048))


def open_torch(
    kind: str, index: int, threads: int | None, is_invariant: bool | None = None
) -> "TorchBackend":
    """If `is_invariant` is None, a GPU is batch-invariant for each model that supports that."""
    if kind == "torch-cpu":
        torch.set_num_threads(threads or host.thread_budget().count)
        return TorchBackend(Target(torch.device("cpu"), torch.float32, False, False), kind)
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise ConfigError("The device mps is not available: torch finds no Apple GPU.")
        target = Target(torch.device("mps"), torch.bfloat16, False, False)
        return TorchBackend(target, kind, prefers_invariance=is_invariant is None)
    is_built = torch.version.hip if kind == "rocm" else torch.version.cuda
    if not is_built or index >= torch.cuda.device_count():
        cause = f"finds {torch.cuda.device_count()} GPUs" if is_built else f"has no {kind} support"
        raise ConfigError(
            f"The device {kind}:{index} is not available: torch {torch.__version__} {cause}."
        )
    card = torch.cuda.get_device_properties(index)
    fp8: Fp8 | None
    if kind == "rocm":
        uses_triton, half = card.gcnArchName.startswith(_AMD_FOR_TRITON), torch.bfloat16
        fp8 = "e4m3fnuz" if card.gcnArchName.startswith("gfx94") else None
    else:
        fp8 = "e4m3" if (card.major, card.minor) >= _OLDEST_FOR_FP8 else None
        uses_triton = (card.major, card.minor) >= _OLDEST_FOR_TRITON
        half = torch.bfloat16 if uses_triton else torch.float16
    if uses_triton:
        _require_triton(kind)
    elif is_invariant:
        raise ConfigError(
            f"batch_invariant needs the Triton kernels, which {card.name} cannot run."
        )
    target = Target(
        torch.device("cuda", index),
        half,
        uses_triton,
        replays=True,
        vendor="amd" if kind == "rocm" else "nvidia",
        fp8=fp8,
        is_invariant=bool(is_invariant),
    )
    name = f"{kind}:{index} ({card.name})"
    backend = TorchBackend(target, name, prefers_invariance=is_invariant is None)
    backend.warms_up = True
    if uses_triton:
        sizes = (tokens for least, tokens in _CHUNK_TOKENS if card.total_memory >= least)
        backend.chunk_tokens = next(sizes, None)
    return backend


def _require_triton(kind: str) -> None:
    """Triton builds a launcher in C for each kernel, so it needs a compiler at run time."""
    if importlib.util.find_spec("triton") is None:
        raise ConfigError(f"The device {kind} needs `{hardware.install_command('gpu')}`.")
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        cause = f"CC names {named}, which is not a program" if named else "none is installed"
        raise ConfigError(
            f"The device {kind} needs a C compiler for Triton, and {cause}. "
            "Install gcc or clang, or set CC to one."
        )
    from triton.runtime import driver

    try:
        driver.active.get_current_target()  # This builds the first such module.
    except subprocess.CalledProcessError as error:
        raise ConfigError(
            f"The device {kind} needs Triton, whose C code {error.cmd[0]} could not compile. "
            "Install the headers of Python and of the C library: on Debian, python3-dev and "
            "libc6-dev."
        ) from error


class TorchBackend:
    def __init__(self, target: Target, name: str, prefers_invariance: bool = False) -> None:
        """`prefers_invariance` turns batch invariance on for each model that supports it."""
        self._target = target
        self._prefers_invariance = prefers_invariance
        self.description = f"{name}, {'Triton kernels' if target.uses_triton else 'plain torch'}"
        self.kernels = f"{self.description.partition(' ')[2]} {target.half} {torch.__version__}"
        if target.is_invariant or prefers_invariance:
            self.kernels += " batch-invariant"
        self.arithmetic = self.kernels
        self.is_software = target.device.type == "cpu"
        self.has_own_memory = target.is_cuda
        self.chunk_tokens: int | None = None
        self.warms_up = False

    def available_memory(self) -> int:
        if self._target.device.type == "mps":
            return min(host.available_memory(), int(torch.mps.recommended_max_memory()))
        if not self._target.is_cuda:
            return host.available_memory()
        with capture_lock:
            torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(self._target.device)[0])

    def refusal(self, plan: ModelPlan) -> str | None:
        if plan.cache_format not in ("f16", "q8"):
            return f"a {plan.cache_format} KV cache"
        if self._target.is_invariant and (varying := self._varying_part(plan)):
            return f"{varying} with batch_invariant"
        return OPERATIONS.refusal(plan)

    def _varying_part(self, plan: ModelPlan) -> str | None:
        """Names something whose sums cannot be given one order for any batch."""
        if not self._target.uses_triton:
            return "plain torch"
        ops = (op for program in plan.programs.values() for op in program.ops)
        return next((op.title or type(op).__name__ for op in ops if varies_with_batch(op)), None)

    def _target_for(self, plan: ModelPlan) -> Target:
        if self._prefers_invariance and self._varying_part(plan) is None:
            return replace(self._target, is_invariant=True)
        return self._target

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        target, pages = self._target, tuple(map(page_bytes, plan.state))
        buffers = _WORKING_BYTES + sampling.BYTES_A_LOGIT * plan.vocabulary_size
        for name, program in plan.programs.items():
            counts = dict(zip(("tokens", "outputs"), capacity.rows_of(name, program), strict=True))
            live = set(assign_buffers(program).values())
            buffers += sum(4 * counts[buffer.rows] * buffer.width for buffer in live)
        if target.is_cuda and "main" in plan.programs:
            # Graphs keep their working memory apart from that of other runs, and pass values
            # through buffers of their own.
            peak = self._profiled(plan, weights, capacity) * (3 if target.replays else 1)
            buffers = max(buffers, peak + sampling.BYTES_A_LOGIT * plan.vocabulary_size)
        if target.replays:
            buffers += sum(pages)  # The spare pages, for rows that only pad.
        return Footprint(weight_bytes(plan.weights, weights), buffers, pages)

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: Peers | None = None
    ) -> TorchExecutor:
        return self._load(plan, weights, capacity, peers, run_experts=None)

    def load_with_host_experts(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, run_experts: RunExperts
    ) -> TorchExecutor:
        return self._load(plan, weights, capacity, None, run_experts)

    def _load(
        self,
        plan: ModelPlan,
        weights: WeightSource,
        capacity: Capacity,
        peers: Peers | None,
        run_experts: RunExperts | None,
    ) -> TorchExecutor:
        if (refused := self.refusal(plan)) is not None:
            raise ModelLoadError(f"{self.description} cannot run {refused}.")
        target, rank, all_reduce = self._target_for(plan), 0, None
        if self._prefers_invariance and not target.is_invariant:
            logger.warning(
                "This model runs without batch_invariant, which does not cover %s. "
                "So a reply on %s may depend on the other requests.",
                self._varying_part(plan),
                self.description,
            )
        message = (
            f"{self.description} ran out of memory while the model was loaded. "
            "Try a lower gpu_memory_utilization."
        )
        with target.current(), out_of_memory_as(ModelLoadError, message):
            if peers is not None:
                from tokenmill.backends.torch.distributed import ProcessGroup

                rank, all_reduce = peers.rank, ProcessGroup(peers, target).all_reduce
            loaded = DeviceWeights(plan.weights, weights, target)
            executor = TorchExecutor(target, plan, loaded, capacity, rank, all_reduce, run_experts)
            if self.warms_up:
                executor.warm_up()
            return executor

    def rehearsal(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity
    ) -> tuple[TorchExecutor, Batch]:
        """The largest step, on blank weights and one page, which take almost no memory."""
        target, rows = replace(self._target_for(plan), replays=False), capacity.rows
        blank = DeviceWeights(plan.weights, weights, target, is_blank=True)
        one_page = replace(capacity, pages=(1,) * len(plan.state))
        executor = TorchExecutor(
            target, plan, blank, one_page, all_reduce=lambda x: None, run_experts=blank_experts
        )
        for index, group in enumerate(plan.state):  # The step reads a past that nothing wrote.
            executor.import_page(index, 0, memoryview(bytearray(page_bytes(group))))
        main, zeros = plan.programs["main"], np.zeros(rows, np.int32)
        widths = {op.width for op in main.ops if isinstance(op, Embed) and op.index == "tokens"}
        # Tables of different widths, as in Gemma 4, leave no width that features could have.
        features = np.zeros((1, *widths), np.float32) if len(widths) == 1 else None
        batch = Batch(
            tokens=zeros if features is None else zeros - 1,
            positions=zeros,
            row_starts=indices([0, rows]),
            past_lens=indices([1]),
            block_tables=(np.zeros((1, pages_for(rows + 1)), np.int32),) * len(plan.state),
            out_rows=np.arange(min(rows, capacity.out_rows), dtype=np.int32),
            features=features,
            source_lens=indices([1]),
            inputs={
                name: np.zeros((rows, value.width), NUMPY_TYPES[value.dtype])
                for name, value in inputs_of(main).items()
            },
        )
        return executor, batch

    def _profiled(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> int:
        message = f"{self.description} has no room for even one layer."
        with self._target.current(), out_of_memory_as(ModelLoadError, message):
            executor, batch = self.rehearsal(plan, weights, capacity)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            executor.forward(batch)
            return int(torch.cuda.max_memory_allocated() - before)
