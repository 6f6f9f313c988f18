"""Two steps in flight, the second of which takes its tokens from the first."""

from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from tests.invariance.test_speculation import TIGHT, replies, varied_requests
from tests.support.checkpoints import quiet_engine
from tests.support.faults import core_of
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.running import HostSampler
from tokenmill.contracts.backend import StepResult

# Its replies outgrow the cache together, so one is preempted whatever the threads' timing.
CROWD = {"prompt": [[token] * 5 for token in range(10, 14)], "max_tokens": 70, "ignore_eos": True}
REQUESTS = [*varied_requests(16), CROWD | {"seed": 0, "echo": False}]


class ChainingExecutor:
    """The CPU's kernels behind a queue, as a GPU's are. Each step runs as late as it may."""

    depth = 1
    chains_steps = True

    def __init__(self, executor):
        self._executor = executor
        self._sampler = HostSampler()
        self._queue = deque()
        self._last = None
        self.chained_rows = self.late_masks = 0
        self.on_chained_step = lambda: None

    def submit(self, batch, sampling):
        assert self._last is None or self._last["sampling"].done()
        step = {"batch": batch, "sampling": sampling, "earlier": self._last}
        self._queue.append(step)
        self._last = step
        if is_late := batch.token_sources is not None:
            self.chained_rows += len(batch.token_sources)
            self.on_chained_step()
        assert sampling.done() != is_late

        def collect():
            while "logits" not in step:
                self._forward(self._queue.popleft())
            self.late_masks += is_late * len(sampling.result(0).masks)
            return StepResult(self._samples(step), 1e-3)

        return collect

    def __getattr__(self, name):
        """Any other call comes after the forward passes that were submitted."""
        while self._queue:
            self._forward(self._queue.popleft())
        return getattr(self._executor, name)

    def _forward(self, step):
        batch, earlier = step["batch"], step.pop("earlier")
        tokens = batch.tokens.copy()
        if batch.token_sources is not None:
            rows, sources = batch.token_sources.T
            tokens[rows] = np.maximum(0, self._samples(earlier)["token"][sources, 0])
        batch = replace(batch, tokens=tokens, token_sources=None)
        step["logits"] = self._executor.forward(batch).copy()

    def _samples(self, step):
        return self._sampler.sample(step["logits"].copy(), step["sampling"].result(0))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_next", "t5"])
def test_aborts_and_preemptions_leak_no_page_and_change_no_bit(family_folder, monkeypatch, family):
    folder = family_folder(family)
    requests = [request | {"echo": family != "t5" and request["echo"]} for request in REQUESTS]
    with quiet_engine(folder, speculative_mode="disable") as engine:
        expected = replies(engine, requests, 1)

    # Enough recurrent states for a full batch, so that attention's pages run out.
    monkeypatch.setattr("tokenmill.loading.sizing._TOKENS_A_STATE", 20)
    load = CpuBackend.load
    monkeypatch.setattr(CpuBackend, "load", lambda *given: ChainingExecutor(load(*given)))
    options = {"speculative_mode": "disable", "kv_cache_host_size": "16MB", **TIGHT}
    with quiet_engine(folder, **options) as engine:
        core = core_of(engine)
        executor = core._executor
        # Each is aborted with a chained row in flight, and leaves its pages to the prefix cache.
        for number, request in enumerate(requests):
            executor.on_chained_step = lambda name=f"r{number}": engine.abort(name)
            engine.completions.create(**request, request_id=f"r{number}")
        assert engine.metrics()["completion_tokens_sum"] < sum(tokens for _, tokens in expected) / 2

        assert replies(engine, requests) == expected
        assert engine.metrics()["preemptions_sum"] > 0
        assert executor.chained_rows > 100
        assert executor.late_masks > 10
        engine.reset()
        assert replies(engine, requests) == expected
        assert engine.metrics()["restored_pages_sum"] > 0
