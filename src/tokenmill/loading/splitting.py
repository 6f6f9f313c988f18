"""Chooses how much of a model a GPU takes, and how much is left to the CPU."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.config.engine import EngineConfig, split_settings
from tokenmill.contracts.backend import (
    Backend,
    Capacity,
    Footprint,
    HostExpertsBackend,
    WeightSource,
    chunk_tokens_of,
)
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.loading.sizing import modest_limits, with_chunk_size
from tokenmill.parallel.split import Split, Splitter, can_be_split
from tokenmill.parallel.split_backend import SplitBackend
from tokenmill.scheduler.scheduler import SchedulerLimits

logger = logging.getLogger(__name__)

# An inferred window narrows down to this before anything leaves the GPU.
_NARROWEST_WINDOW = 4096


def split_as_asked(
    config: EngineConfig, gpu: Backend, plan: ModelPlan, threads: int | None
) -> Backend:
    """`gpu` itself if the options leave nothing to the CPU."""
    option = split_settings(config)[0]
    if not can_be_split(plan):
        if config.cpu_moe or config.cpu_moe_layers or config.gpu_layers:
            logger.warning("%s has no effect: only a decoder that generates is split.", option)
        return gpu
    splitter = Splitter(plan)
    cpu_moe_layers = splitter.layers if config.cpu_moe else config.cpu_moe_layers or 0
    if cpu_moe_layers and not splitter.has_experts:
        logger.warning("No experts are moved to the CPU: this model has none.")
    gpu_layers = None if config.gpu_layers == -1 else config.gpu_layers
    split = splitter.as_asked(gpu_layers, cpu_moe_layers)
    if split.cpu_moe_layers and not isinstance(gpu, HostExpertsBackend):
        raise ConfigError(
            f"{'cpu_moe' if config.cpu_moe else 'cpu_moe_layers'} needs cuda, rocm, mps or "
            f"torch-cpu. {gpu.description} can leave only whole layers to the CPU: give gpu_layers."
        )
    return gpu if split == Split() else SplitBackend(gpu, CpuBackend(threads), splitter, split)


class Fitted(NamedTuple):
    backend: Backend
    chunk_tokens: int | None
    """The default of `prefill_chunk_size`, if it is not the usual one."""
    fits: bool


@dataclass(frozen=True)
class CardFit:
    """Fits a decoder to the `usable` bytes of a GPU's own memory."""

    config: EngineConfig
    gpu: Backend
    plan: ModelPlan
    weights: WeightSource
    add_draft: Callable[[Footprint, SchedulerLimits], Footprint]
    usable: int

    def choose(self) -> Fitted:
        """The back end that leaves the least to the CPU, or else the one that comes nearest."""
        for chunk_tokens in dict.fromkeys((chunk_tokens_of(self.gpu), None)):
            if self._fits_whole(with_chunk_size(self.config, self.plan, chunk_tokens)):
                return Fitted(self.gpu, chunk_tokens, fits=True)
        splitter, cpu = Splitter(self.plan), CpuBackend()
        splits = splitter.candidates(moves_experts=isinstance(self.gpu, HostExpertsBackend))
        if not splits:
            return Fitted(self.gpu, None, fits=False)
        limits = modest_limits(self.config, self.plan)

        def fits(split: Split) -> bool:
            backend = SplitBackend(self.gpu, cpu, splitter, split)
            return self._fits(partial(backend.gpu_footprint, self.weights), limits)

        first = bisect_left(splits, True, key=fits)
        backend = SplitBackend(self.gpu, cpu, splitter, splits[min(first, len(splits) - 1)])
        return Fitted(backend, None, fits=first < len(splits))

    def _fits_whole(self, config: EngineConfig) -> bool:
        if config.max_single_sequence_length is None:
            window = min(self.plan.context_window, _NARROWEST_WINDOW)
            config = replace(config, max_single_sequence_length=window)
        limits = modest_limits(config, self.plan)
        return self._fits(partial(self.gpu.footprint, self.plan, self.weights), limits)

    def _fits(self, measure: Callable[[Capacity], Footprint], limits: SchedulerLimits) -> bool:
        try:
            footprint = self.add_draft(measure(limits.capacity), limits)
        except ModelLoadError:  # The profiling run itself has found no room.
            return False
        return footprint.total(limits.capacity.pages) <= self.usable
