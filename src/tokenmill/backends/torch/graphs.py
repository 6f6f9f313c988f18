"""Captures work on a GPU as CUDA graphs, which ROCm has under the same name."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from tokenmill.backends.torch.target import Target, capture_lock

Work = Callable[[], object]


class Recorder(Protocol):
    def record(self, stretches: Sequence[Work]) -> list[Work]:
        """Call each stretch in turn, and return a replay of its launches. None takes effect now.

        All recordings share their working memory. So those of one call must be replayed in
        their order, and with no other in between.
        """


def recorder_for(target: Target) -> Recorder | None:
    return _CudaRecorder(target.device) if target.is_cuda else None


class _CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        # Graphs share their working memory only if they are captured on one stream.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, stretches: Sequence[Work]) -> list[Work]:
        with capture_lock, _no_collections():
            # This is `torch.cuda.graph`, which would wait and empty the cache for every stretch.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            with torch.cuda.stream(self._stream):
                replays = [self._capture(stretch) for stretch in stretches]
            self._stream.synchronize()
        return replays

    def _capture(self, stretch: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # Other models' threads may launch work meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            stretch()
        finally:
            graph.capture_end()
        replay: Work = graph.replay
        return replay


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A collection may destroy an unloaded model's graph, which is forbidden during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
