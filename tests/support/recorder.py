"""Sees the logits from which a running engine samples."""

from collections import defaultdict

import numpy as np

from tests.support.faults import core_of
from tokenmill.backends.reference.sampling import sample


class Recorder:
    """Requests are told apart by their seeds."""

    def __init__(self, engine):
        self.steps = defaultdict(dict)
        self._executor = core_of(engine)._executor
        self._executor.step = self._step

    def logits(self, seed):
        return np.array([logits for logits, _ in self.steps[seed].values()])

    def tokens(self, seed):
        return [token for _, token in self.steps[seed].values()]

    def _step(self, batch, sampling):
        logits = self._executor.forward(batch).copy()
        result = sample(logits, sampling)
        for rule, row, token in zip(sampling.params, logits, result["token"][:, 0], strict=True):
            # The rows after a wrong guess are sampled again, which replaces them.
            self.steps[int(rule["seed"])][int(rule["position"])] = (row, int(token))
        return result
